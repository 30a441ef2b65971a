#!/bin/busybox sh
# The virtual machine's first process. It mounts the host's files as its root, under a tmpfs
# overlay that takes every write, and runs /job there. The job's status goes to the second serial port.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mkdir /host /memory /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000,access=any host /host
mount -t tmpfs memory /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
mount -t tmpfs -o mode=755 run /new/run
mkdir -m 1777 /new/run/tmp
ip link set lo up
cp /job /bin/busybox /new/run
exec switch_root /new /run/busybox sh -c \
    '/bin/sh /run/job </dev/null 2>&1 | cat; cat /run/status >/dev/ttyS1; /run/busybox poweroff -f'
