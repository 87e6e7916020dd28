#!/bin/sh
# Starts a Ceph monitor on host1 and an OSD on each of host2 and host3, all on the RDMA messenger. Then it stores an
# object with two replicas and reads it back. Run it in an empty folder: uroce lab --hosts 3 sh ceph.sh
set -eu

new_uuid() { cat /proc/sys/kernel/random/uuid; }

# Ceph's default buffers would take 4 GiB in each process.
export CEPH_CONF="$PWD/ceph.conf"
cat >"$CEPH_CONF" <<END
[global]
fsid = $(new_uuid)
mon_host = v2:10.77.0.1:3300
ms_type = async+rdma
ms_async_rdma_device_name = uroce0
ms_async_rdma_receive_buffers = 256
ms_async_rdma_receive_queue_len = 128
ms_async_rdma_send_buffers = 64
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = $PWD
log_file = $PWD/\$name.log
mon_cluster_log_file = $PWD/cluster.log
mon_data = $PWD/\$name
osd_data = $PWD/\$name
osd_objectstore = memstore
osd_pool_default_size = 2
END

ceph-mon -i a --mkfs
ceph-mon -i a
for osd in 0 1; do
    uuid=$(new_uuid)
    mkdir osd.$osd
    ceph osd new "$uuid"
    uroce on host$((osd + 2)) ceph-osd -i $osd --mkfs --osd-uuid "$uuid"
    uroce on host$((osd + 2)) ceph-osd -i $osd
done
ceph osd pool create data 1

head -c 16M /dev/urandom >object
rados -p data put name object
rados -p data get name copy
cmp object copy
echo "The object came back intact"
uroce stat --json >stat.json
