// Calls that are bound once and run many times.
#include "check.h"

static pillion_prepared *prepare(pillion_client *client, const char *settings, pillion_tensor *x,
                                 pillion_tensor *y) {
    pillion_request *request = new_request(client, "double.onnx", settings);
    pillion_prepared *call;
    OK(pillion_request_input(request, "x", x));
    if (y) OK(pillion_request_output(request, "y", y));
    OK(pillion_request_prepare(request, &call));
    pillion_request_free(request);
    return call;
}

static void each_run_reads_what_the_input_holds_then(pillion_client *client) {
    pillion_tensor *x = new_row(client, 0), *y = new_row(client, 0);
    pillion_prepared *placed = prepare(client, NULL, x, y);
    pillion_prepared *free_standing = prepare(client, NULL, x, NULL);
    pillion_result *first, *result;
    OK(pillion_prepared_run(free_standing, &first));
    for (int round = 1; round < 100; round++) {
        for (int at = 0; at < 4; at++) floats(x)[at] = round + at;
        OK(pillion_prepared_run(placed, NULL));
        CHECK(floats(y)[3] == 2 * (round + 3) && !is_busy(x) && !is_busy(y));
        OK(pillion_prepared_run(round % 2 ? placed : free_standing, &result));
        check_doubled(result, round);
        CHECK(stat_of(result, PILLION_STAT_BYTES_COPIED) == 0);
        pillion_result_free(result);
    }
    check_doubled(first, 0);
    pillion_result_free(first);
    pillion_prepared_free(placed);
    pillion_prepared_free(free_standing);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
}

static void a_run_outlives_its_handles(pillion_client *client) {
    pillion_tensor *x = new_row(client, 5), *y = new_row(client, 0);
    pillion_prepared *call = prepare(client, IN_PAIRS, x, y);
    pillion_prepared *partner = prepare(client, IN_PAIRS, x, NULL);
    pillion_pending *pending, *second;
    pillion_result *result;
    CHECK(!is_busy(x) && !is_busy(y));
    OK(pillion_prepared_submit(call, &pending));
    REFUSED("in flight", pillion_prepared_submit(call, &second));
    CHECK(is_busy(x) && is_busy(y));
    pillion_prepared_free(call);
    CHECK(is_busy(x) && is_busy(y));
    pillion_tensor_free(x);
    pillion_tensor_free(y);
    OK(pillion_prepared_run(partner, NULL));
    OK(pillion_pending_wait(pending, &result));
    check_doubled(result, 5);
    CHECK(stat_of(result, PILLION_STAT_BATCH_SIZE) == 2);
    pillion_result_free(result);
    pillion_pending_free(pending);
    pillion_prepared_free(partner);
}

static void plain_data_is_a_constant(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_prepared *call;
    pillion_result *result;
    float plain[] = {5, 6, 7, 8};
    OK(pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(1, 4), plain, sizeof plain));
    OK(pillion_request_prepare(request, &call));
    plain[0] = 0;
    OK(pillion_prepared_run(call, &result));
    check_doubled(result, 5);
    pillion_result_free(result);
    pillion_prepared_free(call);
    REFUSED("NULL", pillion_prepared_run(NULL, NULL));
    REFUSED("pillion_prepared", pillion_prepared_run((pillion_prepared *)request, NULL));
    pillion_request_free(request);
}

int main(void) {
    pillion_client *client = new_client();
    each_run_reads_what_the_input_holds_then(client);
    a_run_outlives_its_handles(client);
    plain_data_is_a_constant(client);
    pillion_client_free(client);
    return 0;
}
