#!/bin/busybox sh
# The guest's PID 1.
export PATH=/bin

busybox mkdir -p /dev /proc /sys /run /tmp
busybox mount -t devtmpfs dev /dev
busybox mount -t proc proc /proc
busybox mount -t sysfs sys /sys
busybox mount -t cgroup2 cgroup /sys/fs/cgroup
busybox modprobe -a $(busybox cat /modules)

busybox sh /script
busybox reboot -f
