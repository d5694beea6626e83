// Streams, from both ends. Part N is the doubled row that starts at N.
#include "serving.h"

#include <poll.h>
#include <semaphore.h>

// A request's first number is how many parts it wants, or one of these.
enum { ENDLESS = 1000000, FAIL_TO_OPEN = -1, FAIL_AFTER_TWO = -2 };

typedef struct {
    int wanted, made;
} Counter;

static pillion_client *client;
static pillion_request *request;
static sem_t closed;
static int opened, made_by_last;

static pillion_status open_counter(void *user, pillion_batch *batch, void **state) {
    const void *x;
    CHECK(user == &opened && *state == user);
    OK(pillion_batch_data(batch, "x", PILLION_FLOAT32, &x, NULL));
    int wanted = *(const float *)x;
    if (wanted == FAIL_TO_OPEN) return pillion_fail(PILLION_INVALID_REQUEST, "cannot open");
    Counter *counter = *state = malloc(sizeof *counter);
    *counter = (Counter){wanted, 0};
    opened++;
    return PILLION_OK;
}

static pillion_status count(void *state, pillion_batch *batch, bool *has_ended) {
    Counter *counter = state;
    void *y;
    if (counter->wanted == FAIL_AFTER_TWO && counter->made == 2) {
        return pillion_fail(PILLION_MODEL_ERROR, "out of parts");
    }
    if ((*has_ended = counter->made == counter->wanted)) return PILLION_OK;
    OK(pillion_batch_output(batch, "y", PILLION_FLOAT32, SHAPE(1, 4), &y));
    for (int at = 0; at < 4; at++) ((float *)y)[at] = 2 * (counter->made + at);
    counter->made++;
    return PILLION_OK;
}

static void close_counter(void *state) {
    __atomic_store_n(&made_by_last, ((Counter *)state)->made, __ATOMIC_RELAXED);
    free(state);
    sem_post(&closed);
}

// Gives how many parts it had made.
static int await_close(void) {
    CHECK(sem_wait(&closed) == 0);
    return __atomic_load_n(&made_by_last, __ATOMIC_RELAXED);
}

static pillion_stream *new_stream(int wanted, size_t prefetch) {
    pillion_stream *stream;
    set_row(request, wanted);
    OK(pillion_request_stream(request, prefetch, &stream));
    return stream;
}

static void take_part(pillion_stream *stream, int number) {
    pillion_result *part;
    OK(pillion_stream_next(stream, &part));
    check_doubled(part, number);
    pillion_result_free(part);
}

// It frees the stream.
static void take_end(pillion_stream *stream) {
    pillion_result *part = (void *)stream;
    bool is_ready;
    OK(pillion_stream_next(stream, &part));
    OK(pillion_stream_is_ready(stream, &is_ready));
    CHECK(!part && is_ready);
    pillion_stream_free(stream);
}

static void await_in_a_loop(pillion_stream *stream) {
    struct pollfd watch = {.events = POLLIN};
    OK(pillion_client_poll_fd(client, &watch.fd));
    for (bool is_ready; OK(pillion_stream_is_ready(stream, &is_ready)), !is_ready;) {
        CHECK(poll(&watch, 1, 60000) == 1);
        OK(pillion_client_progress(client));
    }
}

static void parts_come_in_order(int parts, bool polls) {
    pillion_stream *stream = new_stream(parts, 3);
    for (int at = 0; at <= parts; at++) {
        if (polls) await_in_a_loop(stream);
        at < parts ? take_part(stream, at) : take_end(stream);
    }
    CHECK(await_close() == parts);
}

static void a_stalled_reader_holds_up_nobody_and_can_cancel(void) {
    pillion_stream *stalled = new_stream(ENDLESS, 2);
    pillion_result *part;
    bool is_ready;
    OK(pillion_stream_wait_for(stalled, PILLION_FOREVER, &is_ready));
    CHECK(is_ready);
    take_part(stalled, 0);
    parts_come_in_order(20, false);
    OK(pillion_stream_cancel(stalled));
    CHECK(await_close() <= 1 + 2);
    FAILS(PILLION_CANCELLED, "cancelled", pillion_stream_next(stalled, &part));
    take_end(stalled);

    pillion_stream *dropped = new_stream(ENDLESS, 1);
    take_part(dropped, 0);
    pillion_stream_free(dropped);
    CHECK(await_close() <= 1 + 1);
}

static void an_error_comes_after_the_parts_before_it(void) {
    pillion_result *part;
    pillion_stream *stream = new_stream(FAIL_TO_OPEN, 4);
    REFUSED("cannot open", pillion_stream_next(stream, &part));
    take_end(stream);

    stream = new_stream(FAIL_AFTER_TWO, 4);
    CHECK(await_close() == 2);
    take_part(stream, 0);
    take_part(stream, 1);
    FAILS(PILLION_MODEL_ERROR, "out of parts", pillion_stream_next(stream, &part));
    take_end(stream);
}

static bool streams(const char *name) {
    pillion_model *model;
    bool flag;
    OK(pillion_client_model(client, name, &model));
    OK(pillion_model_streams(model, &flag));
    pillion_model_free(model);
    return flag;
}

static void any_other_model_gives_one_part(void) {
    pillion_model *model;
    pillion_stream *stream;
    pillion_result *result;
    OK(pillion_client_load(client, "double.onnx", "plain", NULL, &model));
    CHECK(streams("counts") && !streams("plain"));
    REFUSED("stream", pillion_request_infer(request, &result));
    pillion_request *plain = request_to(client, "plain");
    set_row(plain, 7);
    REFUSED("prefetch", pillion_request_stream(plain, 0, &stream));
    set_row(plain, 7);
    OK(pillion_request_stream(plain, 1, &stream));
    take_part(stream, 7);
    take_end(stream);
    pillion_request_free(plain);
    pillion_model_free(model);
}

int main(void) {
    Server server = {.open = open_counter, .next = count, .close = close_counter, .user = &opened};
    CHECK(sem_init(&closed, 0, 0) == 0);
    client = new_client();
    start(&server, "counts", new_offer(NULL));
    REFUSED("streams", pillion_provider_serve(server.provider, (pillion_batch_callback)1, NULL));
    request = request_to(client, "counts");
    parts_come_in_order(0, false);
    parts_come_in_order(50, true);
    a_stalled_reader_holds_up_nobody_and_can_cancel();
    an_error_comes_after_the_parts_before_it();
    any_other_model_gives_one_part();

    // Stopping closes what is still open.
    pillion_stream *stream = new_stream(ENDLESS, 1);
    take_part(stream, 0);
    stop(&server);
    CHECK(sem_trywait(&closed) == 0 && sem_trywait(&closed) < 0 && opened == 7);
    pillion_stream_free(stream);
    pillion_request_free(request);
    pillion_client_free(client);
    return 0;
}
