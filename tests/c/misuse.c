// Mistakes get a status and a message.
#include "check.h"

#include <math.h>
#include <sys/wait.h>

static pillion_client *client;
static pillion_model *model;
static pillion_tensor *tensor;
static pillion_request *request;
static pillion_pending *pending;
static pillion_result *result;

// Gives `handle` to every function that takes one. It is NULL, or of a kind that none of them
// takes.
static void refuse_everywhere(void *handle, const char *words) {
    pillion_model *no_model = NULL;
    pillion_tensor *no_tensor = NULL;
    pillion_region *region;
    pillion_stream *stream;
    pillion_provider *provider;
    struct DLManagedTensorVersioned *managed;
    const char *text;
    char *json, bytes[64] = {0};
    void *data;
    size_t count;
    double figure;
    bool flag;
    int fd;
    REFUSED(words, pillion_client_model(handle, "m", &no_model));
    REFUSED(words, pillion_client_load(handle, "m", NULL, NULL, &no_model));
    REFUSED(words, pillion_client_unload(handle, "m"));
    REFUSED(words, pillion_client_status(handle, &json));
    REFUSED(words, pillion_client_poll_fd(handle, &fd));
    REFUSED(words, pillion_client_progress(handle));
    REFUSED(words, pillion_client_close(handle));
    REFUSED(words, pillion_model_describe(handle, NULL, NULL, NULL));
    REFUSED(words, pillion_model_count(handle, NULL, NULL, NULL));
    REFUSED(words, pillion_model_input(handle, 0, NULL, NULL, NULL, NULL));
    REFUSED(words, pillion_model_output(handle, 0, NULL, NULL, NULL, NULL));
    REFUSED(words, pillion_model_metadata_key(handle, 0, &text));
    REFUSED(words, pillion_model_metadata(handle, "k", &text));
    REFUSED(words, pillion_tensor_new(handle, PILLION_BOOL, NULL, 0, &no_tensor));
    REFUSED(words, pillion_tensor_from_strings(handle, SHAPE(0), NULL, NULL, &no_tensor));
    REFUSED(words, pillion_tensor_from_dlpack(handle, NULL, &no_tensor));
    REFUSED(words, pillion_tensor_to_dlpack(handle, &managed));
    REFUSED(words, pillion_tensor_describe(handle, NULL, NULL, NULL, NULL));
    REFUSED(words, pillion_tensor_data(handle, NULL, NULL));
    REFUSED(words, pillion_tensor_string(handle, 0, NULL, NULL));
    REFUSED(words, pillion_tensor_is_busy(handle, &flag));
    REFUSED(words, pillion_region_new(handle, "hip:0", 8, &region));
    REFUSED(words, pillion_region_from_fd(handle, 0, 0, 8, &region));
    REFUSED(words, pillion_region_from_name(handle, "/m", 0, 8, &region));
    REFUSED(words, pillion_region_from_pointer(handle, NULL, bytes, 8, &region));
    REFUSED(words, pillion_region_from_ipc_handle(handle, "hip:0", bytes, 0, 8, &region));
    REFUSED(words, pillion_region_from_device_fd(handle, "hip:0", 0, 8, 0, 8, &region));
    REFUSED(words, pillion_region_tensor(handle, 0, PILLION_BOOL, NULL, 0, &no_tensor));
    REFUSED(words, pillion_region_data(handle, &data));
    REFUSED(words, pillion_region_write(handle, 0, bytes, 8));
    REFUSED(words, pillion_region_read(handle, 0, bytes, 8));
    REFUSED(words, pillion_request_new(handle, &request));
    REFUSED(words, pillion_request_input(handle, "x", tensor));
    REFUSED(words, pillion_request_input(request, "x", handle));
    REFUSED(words, pillion_request_input_data(handle, "x", PILLION_BOOL, NULL, 0, bytes, 1));
    REFUSED(words, pillion_request_output(handle, "y", NULL));
    REFUSED(words, pillion_request_timeout(handle, 1));
    REFUSED(words, pillion_request_priority(handle, 1));
    REFUSED(words, pillion_request_latest_only(handle, ""));
    REFUSED(words, pillion_request_output_on(handle, "y", "hip:0"));
    REFUSED(words, pillion_request_after_stream(handle, NULL, NULL));
    REFUSED(words, pillion_request_infer(handle, &result));
    REFUSED(words, pillion_request_submit(handle, &pending));
    REFUSED(words, pillion_pending_is_done(handle, &flag));
    REFUSED(words, pillion_pending_wait_for(handle, 0, &flag));
    REFUSED(words, pillion_pending_wait(handle, &result));
    REFUSED(words, pillion_pending_cancel(handle));
    REFUSED(words, pillion_result_data(handle, "y", PILLION_BOOL, NULL, NULL));
    REFUSED(words, pillion_result_tensor(handle, "y", &no_tensor));
    REFUSED(words, pillion_result_count(handle, &count));
    REFUSED(words, pillion_result_name(handle, 0, &text));
    REFUSED(words, pillion_result_stat(handle, PILLION_STAT_DEVICE, &figure));
    REFUSED(words, pillion_result_reasons(handle, NULL, NULL));
    REFUSED(words, pillion_result_replay(handle, &text));
    REFUSED(words, pillion_result_step_count(handle, &count));
    REFUSED(words, pillion_result_step(handle, 0, NULL, NULL, NULL));
    REFUSED(words, pillion_client_load_pipeline(handle, "p", "", &no_model));
    REFUSED(words, pillion_model_streams(handle, &flag));
    REFUSED(words, pillion_request_stream(handle, 1, &stream));
    REFUSED(words, pillion_stream_next(handle, &result));
    REFUSED(words, pillion_stream_is_ready(handle, &flag));
    REFUSED(words, pillion_stream_wait_for(handle, 0, &flag));
    REFUSED(words, pillion_stream_cancel(handle));
    REFUSED(words, pillion_offer_input(handle, "x", PILLION_BOOL, NULL, 0));
    REFUSED(words, pillion_offer_output(handle, "y", PILLION_BOOL, NULL, 0));
    REFUSED(words, pillion_offer_settings(handle, NULL));
    REFUSED(words, pillion_offer_device(handle, NULL));
    REFUSED(words, pillion_offer_streams(handle, true));
    REFUSED(words, pillion_client_provide(handle, "p", NULL, &provider));
    REFUSED(words, pillion_client_provide(client, "p", handle, &provider));
    REFUSED(words, pillion_provider_serve(handle, NULL, NULL));
    REFUSED(words, pillion_provider_serve_streams(handle, NULL, NULL, NULL, NULL));
    CHECK(pillion_provider_stop(handle) == PILLION_INVALID_REQUEST);
    REFUSED(words, pillion_batch_describe(handle, "x", NULL, NULL, NULL, NULL));
    REFUSED(words, pillion_batch_data(handle, "x", PILLION_BOOL, NULL, NULL));
    REFUSED(words, pillion_batch_string(handle, "x", 0, NULL, NULL));
    REFUSED(words, pillion_batch_output(handle, "y", PILLION_BOOL, NULL, 0, &data));
    REFUSED(words, pillion_batch_output_on_device(handle, "y", PILLION_BOOL, NULL, 0, &data));
    REFUSED(words, pillion_batch_output_strings(handle, "y", SHAPE(0), NULL, NULL));
    CHECK(!no_model && !no_tensor);
}

static void wrong_handles(void) {
    pillion_connect_options *options;
    OK(pillion_connect_options_new(&options));
    refuse_everywhere(NULL, "is NULL");
    refuse_everywhere(options, "got a pillion_connect_options");
    REFUSED("got a pillion_model", pillion_connect((void *)model, &client));
    REFUSED("is NULL", pillion_connect_options_name(NULL, "n"));
    REFUSED("`path` is NULL", pillion_connect_options_socket(options, NULL));
    REFUSED("NaN", pillion_connect_options_timeout(options, NAN));
    pillion_tensor_free((void *)options);

    pillion_connect_options_free(NULL);
    pillion_client_free(NULL);
    pillion_model_free(NULL);
    pillion_tensor_free(NULL);
    pillion_region_free(NULL);
    pillion_request_free(NULL);
    pillion_pending_free(NULL);
    pillion_result_free(NULL);
    pillion_stream_free(NULL);
    pillion_offer_free(NULL);
    pillion_provider_free(NULL);
    pillion_string_free(NULL);
}

static void wrong_arguments(void) {
    pillion_region *region;
    const char *text;
    float x[4] = {0};
    double figure;
    REFUSED("`out` is NULL", pillion_connect(NULL, NULL));
    REFUSED("`out` is NULL", pillion_request_infer(request, NULL));
    REFUSED("`out` is NULL", pillion_pending_wait(pending, NULL));
    REFUSED("`name` is NULL", pillion_client_model(client, NULL, &model));
    REFUSED("`name` is not UTF-8", pillion_client_model(client, "\xff", &model));
    REFUSED("max_batch = 8", pillion_client_load(client, "sum.onnx", NULL, "fast", &model));
    REFUSED("speed", pillion_client_load(client, "sum.onnx", NULL, "speed = 1", &model));
    FAILS(PILLION_NOT_FOUND, "no.onnx", pillion_client_load(client, "no.onnx", NULL, NULL, &model));
    REFUSED("out of range", pillion_model_input(model, 1, &text, NULL, NULL, NULL));
    REFUSED("out of range", pillion_model_metadata_key(model, SIZE_MAX, &text));
    REFUSED("out of range", pillion_result_name(result, 1, &text));

    REFUSED("got 99", pillion_tensor_new(client, 99, SHAPE(1), &tensor));
    REFUSED("got 0", pillion_tensor_new(client, PILLION_ANY, SHAPE(1), &tensor));
    REFUSED("no fixed size", pillion_tensor_new(client, PILLION_BYTES, SHAPE(1), &tensor));
    REFUSED("[-1, 4]", pillion_tensor_new(client, PILLION_INT8, SHAPE(-1, 4), &tensor));
    REFUSED("at most", pillion_tensor_new(client, PILLION_INT8, SHAPE(INT64_MAX, 4), &tensor));
    REFUSED("at most 32", pillion_tensor_new(client, PILLION_INT8, NULL, SIZE_MAX, &tensor));
    REFUSED("`shape` is NULL", pillion_tensor_new(client, PILLION_INT8, NULL, 1, &tensor));
    REFUSED("is NULL", pillion_tensor_from_strings(client, SHAPE(1), NULL, NULL, &tensor));
    REFUSED("at most", pillion_tensor_from_strings(client, SHAPE(INT64_MAX), NULL, NULL, &tensor));
    REFUSED("holds float32", pillion_tensor_string(tensor, 0, NULL, NULL));
    REFUSED("`managed` is NULL", pillion_tensor_from_dlpack(client, NULL, &tensor));

    REFUSED("takes 16 bytes",
            pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(4), x, 4));
    REFUSED("`data` is NULL",
            pillion_request_input_data(request, "x", PILLION_INT8, SHAPE(4), NULL, 4));
    REFUSED("cannot be",
            pillion_request_input_data(request, "x", PILLION_INT8, SHAPE(4), x, SIZE_MAX));
    REFUSED("NaN", pillion_request_timeout(request, NAN));
    REFUSED("hip:0", pillion_request_after_stream(request, "gpu", NULL));
    REFUSED("no output \"z\"", pillion_result_data(result, "z", PILLION_FLOAT32, NULL, NULL));
    REFUSED("holds float32", pillion_result_data(result, "y", PILLION_INT32, NULL, NULL));
    REFUSED("got 77", pillion_result_stat(result, 77, &figure));

    REFUSED("not an open descriptor", pillion_region_from_fd(client, -1, 0, 8, &region));
    REFUSED("not an open descriptor", pillion_region_from_fd(client, 999, 0, 8, &region));
    REFUSED("private", pillion_region_from_pointer(client, NULL, x, sizeof x, &region));
    REFUSED("`pointer` is NULL", pillion_region_from_pointer(client, NULL, NULL, 8, &region));
    REFUSED("`handle` is NULL",
            pillion_region_from_ipc_handle(client, "hip:0", NULL, 0, 8, &region));
    REFUSED("`device` is NULL", pillion_region_new(client, NULL, 8, &region));
    CHECK(!strcmp(pillion_status_name(PILLION_NOT_FOUND), "NotFound"));
    CHECK(!strcmp(pillion_status_name(-5), "Unknown"));
}

static void free_all(void) {
    pillion_client_free(client);
    pillion_model_free(model);
    pillion_tensor_free(tensor);
    pillion_request_free(request);
    pillion_pending_free(pending);
    pillion_result_free(result);
}

static void use_after_fork(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        FAILS(PILLION_UNAVAILABLE, "fork", pillion_client_model(client, "m", &model));
        FAILS(PILLION_UNAVAILABLE, "fork", pillion_client_progress(client));
        FAILS(PILLION_UNAVAILABLE, "fork",
              pillion_tensor_new(client, PILLION_BOOL, NULL, 0, &tensor));
        FAILS(PILLION_UNAVAILABLE, "fork", pillion_request_infer(request, &result));
        FAILS(PILLION_UNAVAILABLE, "fork", pillion_pending_wait(pending, &result));
        check_doubled(result, 1);
        pillion_request *own = new_request(new_client(), "double.onnx", NULL);
        OK(pillion_request_input(own, "x", tensor));
        call_double(own, 1);
        floats(tensor)[0] = -1;
        free_all();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    CHECK(!strcmp(pillion_last_error(), ""));
    client = new_client();
    tensor = new_row(client, 1);
    OK(pillion_client_load(client, "double.onnx", "m", NULL, &model));
    OK(pillion_request_new(model, &request));
    REFUSED("\"x\"", pillion_request_infer(request, &result));
    OK(pillion_request_input(request, "x", tensor));
    OK(pillion_request_infer(request, &result));
    OK(pillion_request_submit(request, &pending));

    wrong_handles();
    wrong_arguments();
    use_after_fork();

    // None of that harmed anything.
    call_double(request, 1);
    pillion_result_free(result);
    OK(pillion_pending_wait(pending, &result));
    check_doubled(result, 1);
    free_all();
    return 0;
}
