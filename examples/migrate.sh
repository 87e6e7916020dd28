#!/bin/sh
# Migrates a paused QEMU machine with random memory from host1 to host2 over RDMA, and compares its RAM at both ends.
# Run it in an empty folder: uroce lab sh migrate.sh
set -eu

megabytes=64
address=rdma:10.77.0.2:4444
qemu="qemu-system-x86_64 -S -m $megabytes -nodefaults -display none -monitor stdio -machine memory-backend=ram"

head -c ${megabytes}M /dev/urandom >random.ram
mkfifo destination.in
# shellcheck disable=SC2086
uroce on host2 $qemu -object memory-backend-ram,id=ram,size=${megabytes}M -incoming $address \
    <destination.in >destination.log &
destination=$!
exec 3>destination.in

# Asks the destination's monitor until it gives an answer.
await() {
    until grep -q "$2" destination.log; do
        echo "$1" >&3
        sleep 0.1
    done
}

await 'info status' inmigrate
printf '%s\n' "migrate $address" 'info migrate' "pmemsave 0 $((megabytes << 20)) source.ram" quit |
    $qemu -object memory-backend-file,id=ram,size=${megabytes}M,mem-path=random.ram >source.log
grep 'status: completed' source.log
await 'info migrate' 'status: completed'
printf '%s\n' "pmemsave 0 $((megabytes << 20)) destination.ram" quit >&3
wait $destination

cmp source.ram destination.ram
# The BIOS hides a part of the first megabyte.
cmp --ignore-initial=1M random.ram destination.ram
echo "The $megabytes MiB of RAM are the same on both hosts"
