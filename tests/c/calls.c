// Blocking calls, and what they give back.
#include "check.h"

static void connects_with_options(void) {
    pillion_connect_options *options;
    pillion_client *client;
    char *json;
    OK(pillion_connect_options_new(&options));
    OK(pillion_connect_options_socket(options, "no-such-socket"));
    OK(pillion_connect_options_timeout(options, 0.02));
    FAILS(PILLION_UNAVAILABLE, "no-such-socket", pillion_connect(options, &client));
    OK(pillion_connect_options_socket(options, getenv("PILLION_SOCKET")));
    OK(pillion_connect_options_timeout(options, PILLION_FOREVER));
    OK(pillion_connect_options_name(options, "camera-7"));
    OK(pillion_connect(options, &client));
    pillion_connect_options_free(options);
    OK(pillion_client_status(client, &json));
    // The other client has the default name.
    CHECK(strstr(json, "camera-7") && strstr(json, "\"program\""));
    pillion_string_free(json);
    pillion_client_free(client);
}

static void loads_describes_and_unloads(pillion_client *client) {
    pillion_model *model;
    const char *name, *engine;
    const int64_t *shape;
    pillion_dtype dtype;
    size_t max_batch, inputs, outputs, rank;
    OK(pillion_client_load(client, "pair.onnx", "p", "# a = b\nmax_batch = 5\ninstances = 2",
                           &model));
    pillion_model_free(model);
    OK(pillion_client_model(client, "p", &model));
    OK(pillion_model_describe(model, &name, &engine, &max_batch));
    CHECK(!strcmp(name, "p") && !strcmp(engine, "onnxruntime") && max_batch == 5);
    OK(pillion_model_count(model, &inputs, &outputs, NULL));
    CHECK(inputs == 2 && outputs == 2);
    OK(pillion_model_output(model, 1, &name, &dtype, &shape, &rank));
    CHECK(!strcmp(name, "mixed") && dtype == PILLION_FLOAT32);
    CHECK(rank == 2 && shape[0] == -1 && shape[1] == 2);
    FAILS(PILLION_NOT_FOUND, "labels", pillion_model_metadata(model, "labels", &name));
    pillion_model_free(model);
    OK(pillion_client_unload(client, "p"));
    FAILS(PILLION_NOT_FOUND, "\"p\"", pillion_client_model(client, "p", &model));

    OK(pillion_client_load(client, "builtin:identity", NULL, "", &model));
    OK(pillion_model_input(model, 0, NULL, &dtype, &shape, &rank));
    CHECK(dtype == PILLION_ANY && !shape && rank == 0);
    pillion_model_free(model);

    OK(pillion_client_load(client, "../resnet/resnet18.onnx", NULL, "batch = false", &model));
    OK(pillion_model_metadata_key(model, 0, &name));
    CHECK(!strcmp(name, "labels"));
    pillion_model_free(model);
}

static void reuses_a_request_and_counts_copies(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_tensor *x = new_row(client, 1), *y = new_row(client, 0);
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_output(request, "y", y));
    OK(pillion_request_priority(request, 3));
    for (int round = 0; round < 100; round++) {
        for (int at = 0; at < 4; at++) floats(x)[at] = round + at;
        CHECK(call_double(request, round) == 0);
        CHECK(floats(y)[0] == 2 * round && !is_busy(x) && !is_busy(y));
    }
    float plain[] = {5, 6, 7, 8};
    OK(pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(1, 4), plain, sizeof plain));
    plain[0] = -1;
    CHECK(call_double(request, 5) == sizeof plain);
    CHECK(call_double(request, 5) == 0);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
    pillion_request_free(request);
}

static void every_type_comes_back(pillion_client *client) {
    static const size_t sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
    static const uint64_t values[2] = {1, 0};
    pillion_request *request = new_request(client, "builtin:identity", NULL);
    for (pillion_dtype dtype = PILLION_BOOL; dtype <= PILLION_FLOAT64; dtype++) {
        // A scalar, an empty tensor, and a pair.
        const int64_t lengths[] = {1, 0, 2};
        for (size_t at = 0; at < 3; at++) {
            pillion_result *result;
            const void *data;
            size_t count, size = lengths[at] * sizes[dtype];
            OK(pillion_request_input_data(request, "input", dtype, at ? &lengths[at] : NULL, at > 0,
                                          size ? values : NULL, size));
            OK(pillion_request_infer(request, &result));
            OK(pillion_result_data(result, "output", dtype, &data, &count));
            CHECK(count == (size_t)lengths[at] && !memcmp(data, values, size));
            pillion_result_free(result);
        }
    }
    pillion_request_free(request);
}

static void sends_byte_strings(pillion_client *client) {
    pillion_request *request = new_request(client, "strings.onnx", NULL);
    pillion_tensor *text, *twice;
    pillion_result *result;
    const char *strings[] = {"pillion", NULL}, *data;
    size_t sizes[] = {4, 0}, size;
    OK(pillion_tensor_from_strings(client, SHAPE(2), strings, sizes, &text));
    OK(pillion_request_input(request, "text", text));
    OK(pillion_request_infer(request, &result));
    OK(pillion_result_tensor(result, "twice", &twice));
    OK(pillion_tensor_string(twice, 2, &data, &size));
    CHECK(size == 4 && !memcmp(data, "pill", 4));
    OK(pillion_tensor_string(twice, 3, &data, &size));
    CHECK(size == 0);
    REFUSED("out of range", pillion_tensor_string(twice, 4, &data, &size));
    REFUSED("pillion_result_tensor",
            pillion_result_data(result, "twice", PILLION_BYTES, NULL, NULL));
    REFUSED("must be numbers", pillion_request_output(request, "twice", text));
    pillion_tensor_free(text);
    pillion_tensor_free(twice);
    pillion_result_free(result);
    pillion_request_free(request);
}

static void a_result_outlives_its_client_and_feeds_another(pillion_client *other) {
    pillion_client *client = new_client();
    pillion_request *request = new_request(client, "echo.onnx", NULL);
    pillion_tensor *x = new_row(client, 1), *y;
    pillion_result *result;
    const char *text, *fallback;
    const int64_t *shape;
    size_t count;
    pillion_client_free(client);
    OK(pillion_request_input(request, "x", x));
    pillion_tensor_free(x);
    OK(pillion_request_infer(request, &result));
    pillion_request_free(request);

    OK(pillion_result_count(result, &count));
    OK(pillion_result_name(result, 0, &text));
    CHECK(count == 1 && !strcmp(text, "y"));
    OK(pillion_result_reasons(result, &text, &fallback));
    CHECK(!strcmp(text, "idle") && !fallback);
    OK(pillion_result_replay(result, &text));
    CHECK(!text);
    CHECK(stat_of(result, PILLION_STAT_BATCH_SIZE) == 1 &&
          stat_of(result, PILLION_STAT_DEVICE) == -1);
    OK(pillion_result_tensor(result, "y", &y));
    pillion_result_free(result);
    OK(pillion_tensor_describe(y, NULL, &shape, &count, &text));
    CHECK(count == 2 && shape[1] == 4 && !text);
    for (int at = 0; at < 4; at++) floats(y)[at] += 10;

    request = new_request(other, "double.onnx", NULL);
    OK(pillion_request_input(request, "x", y));
    REFUSED("this client shares", pillion_request_output(request, "y", y));
    pillion_tensor_free(y);
    CHECK(call_double(request, 11) >= 16);
    pillion_request_free(request);
}

int main(void) {
    pillion_client *client = new_client();
    connects_with_options();
    loads_describes_and_unloads(client);
    reuses_a_request_and_counts_copies(client);
    every_type_comes_back(client);
    sends_byte_strings(client);
    a_result_outlives_its_client_and_feeds_another(client);
    pillion_client_free(client);
    return 0;
}
