// What the C tests of providers share: each is served by a thread, on a connection of its own.
#include "check.h"

#include <pthread.h>

typedef struct {
    // Either the first, or the other three.
    pillion_batch_callback batch;
    pillion_open_callback open;
    pillion_next_callback next;
    pillion_close_callback close;
    void *user;

    pillion_provider *provider;
    pthread_t thread;
} Server;

// From "x" to "y", which are rows of four.
static inline pillion_offer *new_offer(const char *settings) {
    pillion_offer *offer;
    OK(pillion_offer_new(&offer));
    OK(pillion_offer_input(offer, "x", PILLION_FLOAT32, SHAPE(-1, 4)));
    OK(pillion_offer_output(offer, "y", PILLION_FLOAT32, SHAPE(-1, 4)));
    OK(pillion_offer_settings(offer, settings));
    return offer;
}

static inline void *serve(void *argument) {
    Server *it = argument;
    OK(it->batch
           ? pillion_provider_serve(it->provider, it->batch, it->user)
           : pillion_provider_serve_streams(it->provider, it->open, it->next, it->close, it->user));
    return NULL;
}

// It frees the offer.
static inline void start(Server *server, const char *name, pillion_offer *offer) {
    pillion_client *client = new_client();
    OK(pillion_offer_streams(offer, !server->batch));
    OK(pillion_client_provide(client, name, offer, &server->provider));
    pillion_offer_free(offer);
    pillion_client_free(client);
    CHECK(pthread_create(&server->thread, NULL, serve, server) == 0);
}

static inline void stop(Server *server) {
    OK(pillion_provider_stop(server->provider));
    CHECK(pthread_join(server->thread, NULL) == 0);
    pillion_provider_free(server->provider);
}

static inline pillion_request *request_to(pillion_client *client, const char *name) {
    pillion_model *model;
    pillion_request *request;
    OK(pillion_client_model(client, name, &model));
    OK(pillion_request_new(model, &request));
    pillion_model_free(model);
    return request;
}

// Sets "x" to a row as new_row makes it.
static inline void set_row(pillion_request *request, float first) {
    float x[] = {first, first + 1, first + 2, first + 3};
    OK(pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(1, 4), x, sizeof x));
}
