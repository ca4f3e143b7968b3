// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Updates SCTP's CRC-32C after its ports change, which no helper does.
//
// A CRC is linear: changing a packet's first word by `delta` changes its CRC by delta * x^(8 * size), modulo
// the polynomial. That takes no pass over the payload.
#pragma once

#include "packet.h"

#define SCTP_CHECKSUM_OFFSET 8
#define SCTP_HEADER_SIZE     12

// Polynomials are bit-reversed, as on the wire: the top bit is x^0.
#define CRC32C_POLYNOMIAL 0x82f63b78
#define X_TO_THE(n)       (0x80000000 >> (n))

__noinline __u32 crc32c_multiply(__u32 a, __u32 b) {
    __u32 product = 0;
    for (int i = 0; i < 32; i++, a <<= 1) {
        product ^= b * (a >> 31);
        b = (b >> 1) ^ (CRC32C_POLYNOMIAL * (b & 1));
    }
    return product;
}

__noinline __u32 crc32c_advance(__u32 delta, __u32 size) {
    __u32 power = X_TO_THE(8);
    for (int bit = 0; bit < 16; bit++, size >>= 1) {
        if (size & 1)
            delta = crc32c_multiply(delta, power);
        power = crc32c_multiply(power, power);
    }
    return delta;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "SCTP stores its CRC little-endian");

INLINE long update_sctp_checksum(struct __sk_buff *skb, const struct ip_header *ip, __u32 ports_delta) {
    const __u32 header = ip->payload_offset;
    __u32 crc, size = ip->payload_size;
    if (bpf_skb_load_bytes(skb, header + SCTP_CHECKSUM_OFFSET, &crc, sizeof crc))
        return -1;
    // A first fragment does not tell the whole packet's size, but its chunk does: SCTP leaves fragmenting to
    // IP only for a chunk that is too large by itself.
    if (ip->fragment == FIRST_FRAGMENT) {
        __be16 chunk_size;
        if (bpf_skb_load_bytes(skb, header + SCTP_HEADER_SIZE + 2, &chunk_size, sizeof chunk_size))
            return -1;
        size = SCTP_HEADER_SIZE + ((bpf_ntohs(chunk_size) + 3) & ~3);
    }
    // Zero means that a device further on computes it.
    if (!crc || !ports_delta)
        return 0;
    crc ^= crc32c_advance(ports_delta, size);
    return bpf_skb_store_bytes(skb, header + SCTP_CHECKSUM_OFFSET, &crc, sizeof crc, BPF_F_RECOMPUTE_CSUM);
}
