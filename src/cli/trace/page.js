"use strict";
// Whatever comes from the capture goes into the page only as a text node.

const data = JSON.parse(document.getElementById("data").textContent);
const { summary, names } = data;
const byId = (id) => document.getElementById(id);
const ROWS_AT_ONCE = 300;
const view = { connection: null, rows: [], firstRow: 0 };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, units) {
  let unit = 0;
  for (; Math.abs(value) >= 1000 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(4))} ${units[unit]}`;
}
const bytes = (value) => (value < 10000 ? `${Math.round(value)} B` : scaled(value, ["B", "kB", "MB", "GB"]));
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const number = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const end = (address, qp) => (qp === null ? address : `${address} QP 0x${qp.toString(16)}`);
const endsOf = ({ directions: [flow] }) => [end(flow.source, flow.source_qp), end(flow.destination, flow.destination_qp)];

const TROUBLES = [
  ["resent_packets", "resent packet", "resent"], ["naks", "NAK", "error"], ["rnr_naks", "RNR NAK", "wait"],
  ["stalls", "stall", "wait"], ["bad_icrcs", "bad ICRC", "error"], ["gaps", "gap", "error"],
  ["late_packets", "late packet", "resent"], ["malformed_packets", "malformed packet", "error"],
  ["cnps", "CNP", "wait"], ["pfc_pauses", "PFC pause", "wait"], ["link_pauses", "link pause", "wait"],
  ["faults", "injected fault", "error"],
];
const EVENT_STYLES = { resend: "resent", late: "resent", rnr_nak: "wait", stall: "wait", congestion: "wait", pause: "wait" };
const MARK_STYLES = [
  ["NAK", "error"], ["bad ICRC", "error"], ["injected fault", "error"], ["after a gap", "error"], ["RNR NAK", "wait"],
  ["resent", "resent"], ["late", "resent"],
];

function unpack([record, ordinal, time, side, opcode, psn, syndrome, length, verdict, frame]) {
  const { name, response, aeth } = names.opcodes[opcode];
  const marks = names.verdicts.filter((mark, bit) => (verdict >> bit) & 1 && mark !== "cut short");
  const trouble = MARK_STYLES.find(([mark]) => marks.includes(mark));
  const bare = name.replace(/^(RC|UC|UD|XRC)_/, "");
  const refuses = aeth && names.syndromes[syndrome] !== "ACK";
  return {
    record, frame, ordinal, time, side, psn, length, response, marks,
    name: refuses || bare === "ACKNOWLEDGE" ? names.syndromes[syndrome] : bare,
    style: trouble ? trouble[1] : response ? "response" : "request",
    kdeth: /^TID_(WRITE_DATA|READ_RESPONSE|RESYNC|ACK)/.test(name),
    sequenced: name !== "CNP" && name !== "UNKNOWN",
    // TID READ data has a KDETH sequence of its sender's; other responses reuse the requester's PSNs.
    owner: response && name !== "TID_READ_RESPONSE" ? 1 - side : side,
  };
}

function label(packet, last = packet) {
  const packets = last.ordinal - packet.ordinal + 1;
  const marks = packet.marks.filter((mark) => !mark.includes("NAK"));
  return [
    packets > 1 ? `${packets} × ${packet.name}` : packet.name,
    packets > 1 ? `PSN ${packet.psn} to ${last.psn}` : `PSN ${packet.psn}`,
    packet.length && packets === 1 ? bytes(packet.length) : "",
    ...marks,
  ].filter(Boolean).join(" · ");
}

/* The sequence diagram */

// A row is an arrow for one packet or a run of like ones, or a note.
function rowsOf(connection) {
  const rows = [];
  let previous = { ordinal: 0 };
  for (const packet of connection.sampled) {
    const skipped = packet.ordinal - previous.ordinal - 1;
    if (skipped > 0) rows.push({ note: `${count(skipped, "packet")} not drawn`, style: "quiet" });
    if (packet.marks.includes("after a stall"))
      rows.push({ note: skipped > 0 ? "stall" : `stall of ${duration(packet.time - previous.time)}`, style: "wait" });
    const row = rows.at(-1);
    const continues = row?.last && /MIDDLE$|DATA$|RESPONSE$/.test(packet.name) && packet.name === previous.name &&
      packet.side === previous.side && packet.psn === previous.psn + 1 && `${packet.marks}` === `${previous.marks}`;
    if (continues) row.last = packet;
    else rows.push({ packet, last: packet });
    previous = packet;
  }
  return rows;
}

const DIAGRAM = { width: 580, left: 105, right: 545, row: 27 };

function drawRow(row, y) {
  const { left, right } = DIAGRAM;
  const centred = (text, at) => svg("text", { x: (left + right) / 2, y: at, "text-anchor": "middle" }, text);
  if (row.note) {
    const band = svg("rect", { class: "band", x: left, y: y - 15, width: right - left, height: 20 });
    return svg("g", { class: row.style }, band, centred(row.note, y - 1));
  }
  const { packet, last } = row;
  const [from, to, back] = packet.side ? [right, left + 2, 7] : [left, right - 2, -7];
  return svg("g", { class: `arrow ${packet.style}` },
    svg("title", {}, `Frame ${packet.frame}`),
    svg("text", { class: "quiet", x: left - 10, y: y + 4, "text-anchor": "end" }, `${packet.time.toFixed(6)} s`),
    svg("path", { class: "stroke", d: `M${from} ${y}H${to}m${back} -4L${to} ${y}l${back} 4` }),
    centred(label(packet, last), y - 5));
}

function drawDiagram(firstRow, chosen = -1) {
  const { width, left, right, row } = DIAGRAM;
  view.firstRow = Math.max(firstRow, 0);
  const rows = view.rows.slice(view.firstRow, view.firstRow + ROWS_AT_ONCE);
  const height = rows.length * row + 16;
  const highlight = svg("rect", { class: "chosen", y: (chosen - view.firstRow) * row + 5, width, height: chosen < 0 ? 0 : row });
  const box = byId("diagram");
  box.replaceChildren(svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Sequence diagram" },
    highlight,
    svg("path", { class: "lifeline", d: `M${left} 0V${height}M${right} 0V${height}` }),
    ...rows.map((each, index) => drawRow(each, index * row + 24))));
  box.scrollTop = chosen < 0 ? 0 : ((chosen - view.firstRow) * row * box.clientWidth) / width - box.clientHeight / 2;
  byId("earlier").disabled = view.firstRow === 0;
  byId("later").disabled = view.firstRow + ROWS_AT_ONCE >= view.rows.length;
}

function showFrame(record) {
  const index = view.rows.findIndex((row) => row.last && row.last.record >= record);
  drawDiagram(index - ROWS_AT_ONCE / 2, index);
}

/* The plot */

const PLOT = { width: 700, left: 76, right: 676, top: 26 };

function extent(values, margin) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = (high - low) * 0.04 || margin;
  return [low - room, high + room];
}

function ticks([low, high], finest) {
  const rough = Math.max((high - low) / 6, finest), power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / step), length = Math.min(Math.floor(high / step) - first + 1, 12);
  return { step, values: Array.from({ length }, (_, index) => (first + index) * step) };
}

// Splits a connection's packets by PSN sequence, and gives each a height that keeps rising when the PSN wraps.
function sequencesOf(connection) {
  const sequences = new Map();
  for (const packet of connection.sampled.filter((each) => each.sequenced)) {
    const key = packet.owner + 2 * packet.kdeth, shift = packet.kdeth ? 1 : 8;
    if (!sequences.has(key)) {
      const title = `${packet.kdeth ? "TID data" : "Requests"} from ${endsOf(connection)[packet.owner]}`;
      sequences.set(key, { title, modulus: 2 ** (32 - shift), packets: [] });
    }
    const { packets } = sequences.get(key), previous = packets.at(-1);
    packet.height = previous ? previous.height + (((packet.psn - previous.psn) << shift) >> shift) : packet.psn;
    packets.push(packet);
  }
  return [...sequences.values()];
}

function drawAxes(times, heights, x, y, bottom, modulus) {
  const timeTicks = ticks(times, 1e-9);
  const digits = Math.max(0, -Math.floor(Math.log10(timeTicks.step)));
  return svg("g", { class: "quiet" },
    ...ticks(heights, 1).values.flatMap((value) => [
      svg("path", { class: "grid", d: `M${PLOT.left} ${y(value)}H${PLOT.right}` }),
      svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, ((value % modulus) + modulus) % modulus),
    ]),
    ...timeTicks.values.flatMap((value) => [
      svg("path", { class: "grid", d: `M${x(value)} ${PLOT.top}V${bottom}` }),
      svg("text", { x: x(value), y: bottom + 15, "text-anchor": "middle" }, `${(value + 0).toFixed(digits)} s`),
    ]));
}

// One path for each style, with trouble on top.
function drawPoints(packets, x, y) {
  const dot = packets.length > 500 ? 2.5 : 5;
  const shapes = {
    request: ["h0", dot + 1], response: ["h0", dot - 0.5], resent: ["h0", dot + 2],
    wait: ["m0 -5l5 5l-5 5l-5 -5z", 1.8], error: ["m-4 -4l8 8m0 -8l-8 8", packets.length > 500 ? 1.2 : 2],
  };
  return Object.entries(shapes).map(([style, [shape, width]]) => svg("path", {
    class: `stroke points ${style}`,
    style: `stroke-width: ${width}`,
    d: packets.filter((packet) => packet.style === style)
      .map((packet) => `M${x(packet.time).toFixed(1)} ${y(packet.height).toFixed(1)}${shape}`).join(""),
  }));
}

function drawWaits(times, x, bottom) {
  const waits = data.events.filter((event) => event.connection === view.connection.id && event.duration);
  return waits.flatMap((event) => {
    const start = event.kind === "stall" ? event.time - event.duration : event.time;
    const from = x(Math.max(start, times[0])), to = x(Math.min(start + event.duration, times[1]));
    if (to <= from) return [];
    const text = to - from < 110 ? "" : `${event.kind === "stall" ? "stall" : "RNR wait"} ${duration(event.duration)}`;
    return svg("g", { class: "wait" },
      svg("rect", { class: "band", x: from, y: PLOT.top, width: to - from, height: bottom - PLOT.top }),
      svg("text", { x: (from + to) / 2, y: PLOT.top + 14, "text-anchor": "middle" }, text));
  });
}

function watchPointer(plot, { packets, x, y, timeAt, bottom }) {
  const selection = svg("rect", { class: "band request", y: PLOT.top, height: bottom - PLOT.top });
  const readout = svg("text", { x: PLOT.right, y: bottom + 31, "text-anchor": "end" });
  const place = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
  const nearest = (at) => {
    const distance = (packet) => Math.hypot(x(packet.time) - at.x, y(packet.height) - at.y);
    return packets.reduce((best, packet) => (distance(packet) < distance(best) ? packet : best));
  };
  let anchor = null;
  plot.append(selection, readout);
  plot.onpointerdown = (event) => {
    anchor = place(event).x;
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    const at = place(event), packet = nearest(at);
    readout.textContent = `Frame ${packet.frame} · ${label(packet)}`;
    if (anchor !== null) fill(selection, { x: Math.min(anchor, at.x), width: Math.abs(at.x - anchor) }, []);
  };
  plot.onpointerup = (event) => {
    const at = place(event), from = anchor ?? at.x;
    anchor = null;
    if (Math.abs(at.x - from) > 4) drawPlots([timeAt(Math.min(from, at.x)), timeAt(Math.max(from, at.x))]);
    else showFrame(nearest(at).record);
  };
}

function drawPlot(sequence, times, height) {
  const packets = sequence.packets.filter((packet) => packet.time >= times[0] && packet.time <= times[1]);
  if (!packets.length) return html("p", { class: "quiet" }, `${sequence.title}: none drawn in this stretch`);
  const heights = extent(packets.map((packet) => packet.height), 1), bottom = height - 36;
  const scale = (PLOT.right - PLOT.left) / (times[1] - times[0]);
  const x = (time) => PLOT.left + (time - times[0]) * scale;
  const y = (value) => bottom - ((value - heights[0]) / (heights[1] - heights[0])) * (bottom - PLOT.top);
  const plot = svg("svg", { viewBox: `0 0 ${PLOT.width} ${height}`, role: "img", "aria-label": "PSN over time" },
    svg("text", { x: PLOT.left, y: 17 }, sequence.title),
    drawAxes(times, heights, x, y, bottom, sequence.modulus),
    ...drawWaits(times, x, bottom),
    ...drawPoints(packets, x, y));
  watchPointer(plot, { packets, x, y, bottom, timeAt: (at) => times[0] + (at - PLOT.left) / scale });
  return plot;
}

function drawPlots(zoom) {
  const sequences = sequencesOf(view.connection);
  const times = sequences.length && (zoom ?? extent(view.connection.sampled.map((packet) => packet.time), 1e-6));
  byId("plots").replaceChildren(...sequences.map((each) => drawPlot(each, times, sequences.length > 1 ? 220 : 340)));
  if (!sequences.length) byId("plots").append(html("p", { class: "quiet" }, "No packets to draw."));
}

/* The tables */

function choose(connection) {
  connection.sampled ??= connection.samples.map(unpack);
  view.connection = connection;
  view.rows = rowsOf(connection);
  for (const each of data.connections) each.row.classList.toggle("chosen", each === connection);
  byId("ends").replaceChildren(...endsOf(connection).map((text) => html("span", {}, text)));
  drawPlots();
  drawDiagram(0);
}

function tableRow(cells, action) {
  const row = html("tr", action ? { tabindex: 0 } : {}, ...cells.map((cell) => html("td", {}, ...[cell].flat())));
  row.onclick = action;
  row.onkeydown = (event) => event.key === "Enter" && action();
  return row;
}

const badge = (text, style) => html("span", { class: `badge ${style}` }, text);

function connectionRow(connection) {
  const messages = {};
  for (const flow of connection.directions)
    for (const [name, total] of Object.entries(flow.messages)) messages[name] = (messages[name] ?? 0) + total;
  const badges = TROUBLES.filter(([key]) => connection[key]).flatMap(([key, noun, style]) => [badge(count(connection[key], noun), style), " "]);
  connection.row = tableRow([
    connection.id,
    `${connection.service}, ${connection.link}`,
    endsOf(connection).join(connection.paired_by ? " ⇄ " : " → "),
    Object.entries(messages).map(([name, total]) => `${number(total)} ${name}`).join(", "),
    number(connection.packets),
    bytes(connection.bytes),
    connection.duration ? `${bytes(connection.bytes / connection.duration)}/s` : "",
    badges.length ? badges : connection.troubles ? "see the events" : "none",
  ], () => choose(connection));
  return connection.row;
}

function showEvent(event, connection) {
  if (connection !== view.connection) choose(connection);
  showFrame(event.record);
}

function eventRow(event) {
  const connection = data.connections.find((each) => each.id === event.connection);
  return tableRow([
    html("span", { class: "quiet" }, `${event.time.toFixed(6)} s`),
    html("span", { class: "quiet" }, event.connection ? `#${event.connection}` : ""),
    badge(event.label, event.trouble ? (EVENT_STYLES[event.kind] ?? "error") : "quiet"),
    event.text + (event.packets > 1 ? ` (${count(event.packets, "packet")})` : ""),
  ], connection && (() => showEvent(event, connection)));
}

function drawSummary() {
  const tile = (value, noun, style) => html("div", { class: `tile ${style}` }, html("b", {}, number(value)), noun + (value === 1 ? "" : "s"));
  const eventTotal = Object.values(summary.events).reduce((a, b) => a + b);
  document.title = `${summary.file} · uroce trace`;
  byId("file").textContent = summary.file;
  byId("overview").textContent = `${summary.format} · ${count(summary.frames, "frame")} over ${duration(summary.duration)}` +
    (summary.frames ? ` · from ${new Date(summary.start * 1000).toISOString()}` : "");
  byId("warnings").append(...summary.warnings.map((text) => html("p", { class: "warning" }, `Warning: ${text}`)));
  byId("tiles").append(
    tile(summary.packets, "RDMA packet", ""), tile(summary.messages, "message", ""),
    ...TROUBLES.filter(([key], index) => index < 5 || summary[key]).map(([key, noun, style]) => tile(summary[key], noun, summary[key] ? style : "quiet")));
  byId("connections").append(...data.connections.map(connectionRow));
  byId("events").append(...data.events.map(eventRow));
  byId("connections-note").textContent = `${number(data.connections.length)} of ${number(summary.connections)}`;
  byId("events-note").textContent = eventTotal ? `${number(data.events.length)} of ${number(eventTotal)}` : "none";
  byId("legend").append(...[
    ["● request", "request"], ["● response", "response"], ["● resent or late", "resent"],
    ["✕ NAK, gap or damage", "error"], ["◇ RNR NAK", "wait"],
  ].map(([text, style]) => html("span", { class: style }, text)));
}

drawSummary();
byId("earlier").onclick = () => drawDiagram(view.firstRow - ROWS_AT_ONCE);
byId("later").onclick = () => drawDiagram(view.firstRow + ROWS_AT_ONCE);
byId("plots").ondblclick = () => view.connection && drawPlots();
if (data.connections.length) {
  choose(data.connections[0]);
  const first = data.events.find((event) => event.trouble && event.connection === view.connection.id);
  if (first) showFrame(first.record);
} else {
  byId("plots").append(html("p", { class: "quiet" }, "The capture holds no connection."));
  drawDiagram(0);
}
