// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Polices a pod's `kubernetes.io/egress-bandwidth`.
//
// A qdisc on the pod's own device shapes its traffic, and then nothing is dropped here. But a pod can remove
// that qdisc, or bypass it with a packet socket.
#pragma once

#include "maps.h"

#define NANOSECONDS 1000000000ull
// More than the qdisc lets through at once.
#define BURST_TIME  (NANOSECONDS / 10)
#define BURST_BYTES (256 * 1024)

// By device: when the bytes so far will have been paid for, as in the generic cell rate algorithm.
UNPINNED(egress_debts, LRU_HASH, __u32, __u64, 1024, 0);

// Global, to keep its cost off the paths of pods without a limit.
__noinline int exceeds_egress_limit(struct __sk_buff *skb, __u64 bytes_per_second) {
    const __u32 ifindex = skb->ifindex;
    const __u64 now = bpf_ktime_get_ns();
    __u64 *paid_at = bpf_map_lookup_elem(&egress_debts, &ifindex);
    if (!paid_at) {
        bpf_map_update_elem(&egress_debts, &ifindex, &now, BPF_ANY);
        return false;
    }
    const __u64 start = *paid_at > now ? *paid_at : now;
    if (start - now > BURST_TIME + BURST_BYTES * NANOSECONDS / bytes_per_second)
        return true;
    // The qdisc rounds differently, and must never be the faster one.
    *paid_at = start + skb->len * NANOSECONDS / (bytes_per_second + bytes_per_second / 32);
    return false;
}
