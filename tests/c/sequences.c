// Streams whose state the daemon keeps.
#include "check.h"

static void set(pillion_request *request, const char *name, float value) {
    OK(pillion_request_input_data(request, name, PILLION_FLOAT32, SHAPE(1, 1), &value, sizeof value));
}

// Frees the result.
static float sum_in(pillion_result *result) {
    const void *y;
    size_t outputs;
    OK(pillion_result_count(result, &outputs));
    OK(pillion_result_data(result, "y", PILLION_FLOAT32, &y, NULL));
    float sum = *(const float *)y;
    CHECK(outputs == 1);
    pillion_result_free(result);
    return sum;
}

static void every_kind_of_call_is_a_step(pillion_model *model) {
    pillion_sequence *sequence;
    pillion_request *request;
    pillion_pending *pending;
    pillion_prepared *prepared;
    pillion_result *result;
    OK(pillion_model_sequence(model, &sequence));
    OK(pillion_sequence_request(sequence, &request));
    pillion_sequence_free(sequence);
    set(request, "x", 2);
    OK(pillion_request_submit(request, &pending));
    OK(pillion_request_infer(request, &result));
    CHECK(sum_in(result) == 4);
    OK(pillion_pending_wait(pending, &result));
    CHECK(sum_in(result) == 2);
    OK(pillion_request_prepare(request, &prepared));
    pillion_request_free(request);
    for (int round = 3; round < 30; round++) {
        OK(pillion_prepared_run(prepared, &result));
        CHECK(sum_in(result) == 2 * round);
    }
    pillion_pending_free(pending);
    pillion_prepared_free(prepared);
}

static void starts_from_a_first_value_and_ends_at_close(pillion_model *model) {
    pillion_sequence *sequence, *other;
    pillion_request *start, *request;
    pillion_result *result;
    OK(pillion_request_new(model, &start));
    set(start, "sum", 40);
    OK(pillion_request_start_sequence(start, &sequence));
    OK(pillion_sequence_request(sequence, &request));
    REFUSED("not of a sequence", pillion_request_start_sequence(request, &other));
    set(request, "x", 2);
    OK(pillion_request_infer(request, &result));
    CHECK(sum_in(result) == 42);
    OK(pillion_sequence_close(sequence));
    REFUSED("closed", pillion_request_infer(request, &result));
    REFUSED("pillion_sequence", pillion_sequence_close((pillion_sequence *)model));
    pillion_request_free(start);
    pillion_request_free(request);
    pillion_sequence_free(sequence);
}

int main(void) {
    pillion_client *client = new_client();
    pillion_model *model;
    OK(pillion_client_load(client, "running_sum.onnx", NULL, "state = { sum = 'next' }", &model));
    every_kind_of_call_is_a_step(model);
    starts_from_a_first_value_and_ends_at_close(model);
    pillion_model_free(model);
    pillion_client_free(client);
    return 0;
}
