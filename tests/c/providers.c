// Callbacks that are served as models.
#include "serving.h"

#include <signal.h>

enum { REFUSE = 100, BREAK = 200, SAY_NOTHING = 300, FORGET_OUTPUT = 400, MISREAD = 500 };

static pillion_client *client;
static pillion_provider *signalled;

static pillion_status doubles(void *user, pillion_batch *batch) {
    const void *data;
    const int64_t *shape;
    void *y;
    size_t count, rank;
    pillion_dtype dtype;
    bool is_on_device;
    OK(pillion_batch_describe(batch, "x", &dtype, &shape, &rank, &is_on_device));
    OK(pillion_batch_data(batch, "x", PILLION_FLOAT32, &data, &count));
    CHECK(dtype == PILLION_FLOAT32 && !is_on_device && rank == 2 && count == shape[0] * 4ul);
    const float *x = data;
    for (size_t at = 0; at < count; at += 4) {
        if (x[at] == REFUSE) return pillion_fail(PILLION_INVALID_REQUEST, "not a hundred");
        if (x[at] == BREAK) return pillion_fail(PILLION_OK, "it broke \xff");
        if (x[at] == SAY_NOTHING) return (pillion_status)-1;
        if (x[at] == FORGET_OUTPUT) return PILLION_OK;
        if (x[at] == MISREAD) return pillion_batch_data(batch, "x", PILLION_INT8, NULL, NULL);
    }
    OK(pillion_batch_output(batch, "y", PILLION_FLOAT32, shape, rank, &y));
    for (size_t at = 0; at < count; at++) ((float *)y)[at] = 2 * x[at];
    if (user) ++*(int *)user;
    return PILLION_OK;
}

static pillion_pending *submit(pillion_request *request, float first) {
    pillion_pending *pending;
    set_row(request, first);
    OK(pillion_request_submit(request, &pending));
    return pending;
}

// It frees the call, and gives its batch's size.
static double await_doubled(pillion_pending *pending, float first) {
    pillion_result *result;
    OK(pillion_pending_wait(pending, &result));
    check_doubled(result, first);
    double rows = stat_of(result, PILLION_STAT_BATCH_SIZE);
    pillion_result_free(result);
    pillion_pending_free(pending);
    return rows;
}

static void callers_share_batches_but_not_errors(void) {
    int batches = 0;
    Server server = {.batch = doubles, .user = &batches};
    start(&server, "doubles", new_offer(IN_PAIRS));
    pillion_client *other = new_client();
    pillion_request *ours = request_to(client, "doubles"), *theirs = request_to(other, "doubles");
    pillion_pending *good = submit(ours, 1);
    CHECK(await_doubled(submit(theirs, 5), 5) == 2 && await_doubled(good, 1) == 2);

    const struct {
        float first;
        pillion_status status;
        const char *words;
    } faults[] = {
        {REFUSE, PILLION_INVALID_REQUEST, "not a hundred"},
        {BREAK, PILLION_MODEL_ERROR, "it broke"},
        {SAY_NOTHING, PILLION_MODEL_ERROR, "returned -1"},
        {FORGET_OUTPUT, PILLION_MODEL_ERROR, "\"y\""},
        {MISREAD, PILLION_MODEL_ERROR, "holds float32"},
    };
    for (int at = 0; at < 5; at++) {
        pillion_result *result;
        good = submit(ours, at);
        set_row(theirs, faults[at].first);
        FAILS(faults[at].status, faults[at].words, pillion_request_infer(theirs, &result));
        CHECK(await_doubled(good, at) == 1);
    }
    stop(&server);
    CHECK(batches == 1 + 5);
    pillion_request_free(ours);
    pillion_request_free(theirs);
    pillion_client_free(other);
}

static pillion_status swaps(void *user, pillion_batch *batch) {
    const char *strings[2];
    size_t sizes[2];
    (void)user;
    for (int at = 0; at < 2; at++) {
        OK(pillion_batch_string(batch, "pair", 1 - at, &strings[at], &sizes[at]));
    }
    REFUSED("out of range", pillion_batch_string(batch, "pair", 2, NULL, NULL));
    FAILS(PILLION_MODEL_ERROR, "pillion_batch_string",
          pillion_batch_data(batch, "pair", PILLION_BYTES, NULL, NULL));
    return pillion_batch_output_strings(batch, "swapped", SHAPE(2), strings, sizes);
}

static void byte_strings_go_both_ways(void) {
    Server server = {.batch = swaps};
    pillion_offer *offer;
    pillion_tensor *pair, *swapped;
    pillion_result *result;
    const char *string;
    size_t size;
    OK(pillion_offer_new(&offer));
    OK(pillion_offer_input(offer, "pair", PILLION_BYTES, SHAPE(2)));
    OK(pillion_offer_output(offer, "swapped", PILLION_BYTES, SHAPE(2)));
    start(&server, "swaps", offer);
    pillion_request *request = request_to(client, "swaps");
    OK(pillion_tensor_from_strings(client, SHAPE(2), (const char *[]){"a\0b", ""}, (size_t[]){3, 0},
                                   &pair));
    OK(pillion_request_input(request, "pair", pair));
    OK(pillion_request_infer(request, &result));
    OK(pillion_result_tensor(result, "swapped", &swapped));
    OK(pillion_tensor_string(swapped, 0, &string, &size));
    CHECK(size == 0);
    OK(pillion_tensor_string(swapped, 1, &string, &size));
    CHECK(size == 3 && !memcmp(string, "a\0b", 3));
    stop(&server);
    pillion_tensor_free(swapped);
    pillion_tensor_free(pair);
    pillion_result_free(result);
    pillion_request_free(request);
}

static void a_pipeline_tells_of_its_steps(void) {
    Server server = {.batch = doubles};
    pillion_model *model;
    pillion_request *request;
    pillion_result *result, *stats;
    const char *name;
    size_t count, runs;
    start(&server, "step", new_offer(NULL));
    REFUSED("first", pillion_client_load_pipeline(client, "twice",
        "inputs = ['x']\noutputs = { y = 'first.y' }\n"
        "steps.first = { model = 'step', inputs = { x = 'nowhere.y' } }", &model));
    OK(pillion_client_load_pipeline(client, "twice",
        "inputs = ['x']\noutputs = { y = 'second.y' }\n"
        "steps.first = { model = 'step', inputs = { x = 'x' } }\n"
        "steps.second = { model = 'step', inputs = { x = 'first.y' } }", &model));
    OK(pillion_request_new(model, &request));
    float x[] = {0.5, 1, 1.5, 2};
    OK(pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(1, 4), x, sizeof x));
    OK(pillion_request_infer(request, &result));
    check_doubled(result, 1);
    OK(pillion_result_step_count(result, &count));
    OK(pillion_result_step(result, 1, &name, &runs, &stats));
    CHECK(count == 2 && !strcmp(name, "second") && runs == 1);
    REFUSED("out of range", pillion_result_step(result, 2, NULL, NULL, NULL));
    pillion_result_free(result);
    CHECK(stat_of(stats, PILLION_STAT_BATCH_SIZE) == 1);
    CHECK(stat_of(stats, PILLION_STAT_COMPUTE_US) > 0);
    stop(&server);
    pillion_result_free(stats);
    pillion_request_free(request);
    pillion_model_free(model);
}

static void on_signal(int number) {
    (void)number;
    pillion_provider_stop(signalled);
}

static pillion_status misuses_then_stops(void *user, pillion_batch *batch) {
    void *y;
    *(pillion_batch **)user = batch;
    FAILS(PILLION_MODEL_ERROR, "no input \"z\"",
          pillion_batch_describe(batch, "z", NULL, NULL, NULL, NULL));
    FAILS(PILLION_MODEL_ERROR, "holds float32", pillion_batch_string(batch, "x", 0, NULL, NULL));
    REFUSED("`name` is NULL", pillion_batch_data(batch, NULL, PILLION_FLOAT32, NULL, NULL));
    REFUSED("`out` is NULL", pillion_batch_output(batch, "y", PILLION_FLOAT32, SHAPE(1, 4), NULL));
    REFUSED("0 or more", pillion_batch_output(batch, "y", PILLION_FLOAT32, SHAPE(-1, 4), &y));
    REFUSED("`sizes` is NULL", pillion_batch_output_strings(batch, "y", SHAPE(1), NULL, NULL));
    CHECK(pillion_batch_output_on_device(batch, "y", PILLION_FLOAT32, SHAPE(1, 4), &y) &&
          strstr(pillion_last_error(), "GPU"));
    REFUSED("being served", pillion_provider_serve(signalled, doubles, NULL));
    OK(doubles(NULL, batch));
    FAILS(PILLION_MODEL_ERROR, "twice",
          pillion_batch_output(batch, "y", PILLION_FLOAT32, SHAPE(1, 4), &y));
    CHECK(raise(SIGTERM) == 0);
    return PILLION_OK;
}

static void mistakes_are_reported_and_a_signal_loses_no_batch(void) {
    pillion_offer *offer = new_offer("no_such_setting = 1");
    pillion_batch *kept = NULL;
    REFUSED("no_such_setting", pillion_client_provide(client, "strict", offer, &signalled));
    REFUSED("expected settings", pillion_offer_settings(offer, "max_batch"));
    REFUSED("-1 or more", pillion_offer_input(offer, "z", PILLION_BOOL, SHAPE(-2)));
    REFUSED("pillion_dtype", pillion_offer_output(offer, "z", PILLION_ANY, SHAPE(1)));
    REFUSED("`message` is NULL", pillion_fail(PILLION_MODEL_ERROR, NULL));
    OK(pillion_offer_settings(offer, NULL));
    OK(pillion_client_provide(client, "strict", offer, &signalled));
    REFUSED("`callback` is NULL", pillion_provider_serve(signalled, NULL, NULL));
    REFUSED("`open` is NULL", pillion_provider_serve_streams(signalled, NULL, NULL, NULL, NULL));

    pillion_request *request = request_to(client, "strict");
    pillion_pending *pending = submit(request, 1);
    signal(SIGTERM, on_signal);
    OK(pillion_provider_serve(signalled, misuses_then_stops, &kept));
    signal(SIGTERM, SIG_DFL);
    await_doubled(pending, 1);
    REFUSED("only while its callback runs", pillion_batch_string(kept, "x", 0, NULL, NULL));
    pillion_provider_free(signalled);
    pillion_request_free(request);
    pillion_offer_free(offer);
}

int main(void) {
    client = new_client();
    callers_share_batches_but_not_errors();
    byte_strings_go_both_ways();
    a_pipeline_tells_of_its_steps();
    mistakes_are_reported_and_a_signal_loses_no_batch();
    pillion_client_free(client);
    return 0;
}
