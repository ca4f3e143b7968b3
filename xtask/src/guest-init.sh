#!/bin/busybox sh
# PID 1 of the guest that guest.rs boots.
export PATH=/bin

busybox mkdir -p /dev /proc /sys
busybox mount -t devtmpfs dev /dev
busybox mount -t proc proc /proc
busybox mount -t sysfs sys /sys
busybox mount -t cgroup2 cgroup /sys/fs/cgroup
busybox modprobe -a $(busybox cat /modules)

# Emulation makes the fallback's tests slow, and the kernel's WireGuard has its own.
/bin/tests --include-ignored --skip encryption:: --skip firewalls:: --color never $(busybox cat /filter)
busybox reboot -f
