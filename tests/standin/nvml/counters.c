/* Cumulative figures: the scenario's value plus what has accrued in this process, so a new rate causes no jump. */
#include "standin.h"

static const struct { const char *start, *rate; } names[COUNTER_COUNT] = {
    [ENERGY] = {"energy_mj", "power_mw"},
    [NVLINK_TX] = {"nvlink_tx_kib", "nvlink_tx_kib_s"},
    [NVLINK_RX] = {"nvlink_rx_kib", "nvlink_rx_kib_s"},
};

static struct { u64 until_us; double accrued[COUNTER_COUNT]; } meters[MAX_GPUS];

void advance_counters(int gpu, u64 until_us) {
    if (until_us <= meters[gpu].until_us) return;
    double elapsed_s = meters[gpu].until_us ? (until_us - meters[gpu].until_us) / 1e6 : 0;
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        meters[gpu].accrued[counter] += elapsed_s * number(scenario.gpus[gpu], names[counter].rate);
    meters[gpu].until_us = until_us;
}

nvmlReturn_t answer_counter(int gpu, Counter counter, u64 *out) {
    TRY(answer_u64(scenario.gpus[gpu], names[counter].start, out));
    advance_counters(gpu, now_us());
    *out += (u64)meters[gpu].accrued[counter];
    return NVML_SUCCESS;
}
