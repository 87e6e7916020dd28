"""The ratios that the project holds itself to."""
from typing import NamedTuple, Optional

from figures import KIB, MIB
from paths import row_names


class Target(NamedTuple):
    measure: str
    peer: Optional[str]  # None if the measure is a proportion or a time
    bound: Optional[float]  # None if the ratio is only reported
    at_most: bool = False
    every_round: bool = False  # the worst round is judged, not the median


# With --before, these also run on an earlier build. The bounds allow for noise.
NO_LOSS = [Target("shm.mpi", "before.shm.mpi", 1.05, True),
           *(Target(f"shm.{operation}_bw.{size}", f"before.shm.{operation}_bw.{size}", 0.95)
             for size in (64 * KIB, MIB) for operation in ("write", "read", "send"))]


def service_targets() -> list[Target]:
    rows = [Target("shm.instructions", None, 1500, True),
            Target("shm.threads.2", "shm.threads.1", 1.7),
            Target("shm.threads.2_on_vector_0", "shm.threads.1", 1),
            Target("shm.idle.sleeping", "tcp.anywhere.block", 1.1, True),
            Target("shm.apart.send_lat_e", "tcp.apart.block", 1.1, True)]
    rows += [Target(f"shm.{place}.{wait}", f"tcp.{place}.block", 1.1, True)
             for place in ("anywhere", "apart") for wait in ("block", "epoll")]
    rows += [Target(f"shm.{place}.rpc", f"tcp.{place}.rpc", 2) for place in ("anywhere", "apart")]
    rows += [Target(f"{link}.idle.percent_of_core", None, 1, True, every_round=True) for link in ("shm", "wire")]
    return rows + [Target("shm.mpi", "tcp.mpi", None, True),
                   Target("shm.all_pairs_megabytes", None, 256, True)]


def targets() -> list[Target]:
    rows = [Target("shm.send_lat.8", "ucx_shm.lat.8", 1.5, True),
            Target("shm.write_lat.8", "shm.send_lat.8", 1.5, True, every_round=True),
            Target("shm.read_lat.8", "probe.cma_lat", 2, True),
            Target("shm.write_bw.8", "ucx_shm.bw.8", 0.8),
            Target(f"shm.write_bw.{MIB}", "probe.cma_bw", None),
            Target("check.write_bw.8", "shm.write_bw.8", 1 / 3),
            *service_targets(), *NO_LOSS,
            Target("wire.send_lat.8", "ucx_tcp.lat.8", 0.9, True),
            Target("wire.send_lat.8", "probe.udp_lat", None, True),
            Target("wire.write_lat.8", "probe.wakeup_lat", 1.5, True),
            Target("wire.read_lat.8", "probe.wakeup_lat", 3, True),
            Target("wire.write_bw.8", "ucx_tcp.bw.8", 10),
            Target(f"wire.write_bw.{4 * KIB}", f"ucx_tcp.bw.{4 * KIB}", 3),
            Target(f"small_buffer.ud_bw.{4 * KIB}", f"small_buffer.write_bw.{4 * KIB}", 0.5)]
    for operation in ("write", "read", "send"):
        rows += [Target(f"shm.{operation}_bw.{size}", f"ucx_shm.bw.{size}", 1.3) for size in (64 * KIB, MIB)]
        rows += [Target(f"check.{operation}_bw.{64 * KIB}", f"shm.{operation}_bw.{64 * KIB}", 1 / 3)]
        rows += [Target(f"wire.{operation}_bw.{64 * KIB}", f"ucx_tcp.bw.{64 * KIB}", 1.5),
                 Target(f"wire.{operation}_bw.{MIB}", f"ucx_tcp.bw.{MIB}", 1),
                 Target(f"wire.{operation}_bw.{MIB}", "probe.udp_gso_bw_4k", None),
                 Target(f"small_buffer.{operation}_bw", f"wire.{operation}_bw.{MIB}", 0.7)]
    for link in ("shm", "wire"):
        rows += [Target(f"{link}.qps.4096_busy", f"{link}.qps.1_cycling", 0.7),
                 Target(f"{link}.qps.10000_idle", f"{link}.qps.1_alone", 0.95)]
        rows += [Target(f"{link}.idle.{way}", f"{link}.send_lat.8", None, True)
                 for way in ("sleeping", "one_core", "busy_cores")]
    for operation in ("write", "read"):
        plain, tid = f"plain.{operation}", f"tid.{operation}"
        rows += [Target(f"wire.{operation}_bw.{MIB}", f"{plain}_bw", None),
                 Target(f"{plain}.loss_1", f"{plain}.loss_0", 0.5),
                 Target(f"{tid}.loss_1", f"{tid}.loss_0", 0.8),
                 Target(f"{tid}.loss_5", f"{tid}.loss_0", 0.5),
                 Target(f"{tid}.reorder_1", f"{tid}.loss_0", 0.9),
                 Target(f"{tid}.loss_1.resent_per_lost", None, 2, True),
                 Target(f"{tid}.loss_5.resent_per_lost", None, 2, True)]
    for name in row_names():
        rows += [Target(f"path.alone{name}", None, 0.8), Target(f"path.beside_tcp{name}", None, 0.25),
                 Target(f"path.beside_tcp{name}.tcp", None, 0.25)]
    for way in ("start", "every_host"):
        rows += [Target(f"lab.{way}.4", None, 0.3, True), Target(f"lab.{way}.64", None, 2, True)]
    return rows + [Target("tid.incast.percent_resent", None, 0.1, True),
                   Target("tid.incast.percent_from_mean", None, 20, True)]
