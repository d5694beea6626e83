// Prints the five likeliest ImageNet labels for a picture.
//
//   cc classify.c $(pkg-config --cflags --libs pillion) -lm -o classify
//   ./classify resnet18.onnx cat.ppm
#include <math.h>
#include <pillion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIDE = 224, TOP = 5 };

static void die(const char *message) {
    fprintf(stderr, "classify: %s\n", message);
    exit(1);
}

static void check(pillion_status status) {
    if (status != PILLION_OK) die(pillion_last_error());
}

// Scales the middle square of a binary PPM into three normalised planes.
static void read_picture(const char *path, float *planes) {
    static const float mean[] = {0.485f, 0.456f, 0.406f}, spread[] = {0.229f, 0.224f, 0.225f};
    size_t width, height;
    int depth;
    FILE *file = fopen(path, "rb");
    if (!file) die("cannot open the picture");
    if (fscanf(file, "P6 %5zu %5zu %3d%*c", &width, &height, &depth) != 3 || depth != 255 ||
        width - 1 > 99999 || height - 1 > 99999)
        die("expected a binary PPM with 8 bits a colour and no comments");
    unsigned char *rgb = malloc(3 * width * height);
    if (!rgb || fread(rgb, 3 * width, height, file) != height) die("cannot read the whole picture");
    fclose(file);

    size_t square = width < height ? width : height;
    for (size_t at = 0; at < 3 * SIDE * SIDE; at++) {
        size_t colour = at / (SIDE * SIDE);
        size_t x = (width - square) / 2 + at % SIDE * square / SIDE;
        size_t y = (height - square) / 2 + at / SIDE % SIDE * square / SIDE;
        planes[at] = (rgb[3 * (y * width + x) + colour] / 255.0f - mean[colour]) / spread[colour];
    }
    free(rgb);
}

static void print_top(const float *logits, size_t count, const char *labels) {
    double total = 0, ceiling = INFINITY;
    for (size_t at = 0; at < count; at++) total += exp(logits[at]);
    for (int place = 0; place < TOP; place++) {
        size_t best = count;
        for (size_t at = 0; at < count; at++)
            if (logits[at] < ceiling && (best == count || logits[at] > logits[best])) best = at;
        if (best == count) return;
        ceiling = logits[best];
        const char *label = labels;
        for (size_t line = 0; line < best && strchr(label, '\n'); line++)
            label = strchr(label, '\n') + 1;
        printf("%5.1f%%  %.*s\n", 100 * exp(ceiling) / total, (int)strcspn(label, "\n"), label);
    }
}

int main(int argc, char **argv) {
    pillion_client *client;
    pillion_model *model;
    pillion_tensor *pixels;
    pillion_request *request;
    pillion_result *result;
    void *planes;
    const void *logits;
    const char *labels;
    size_t count;
    if (argc != 3) die("usage: classify MODEL.onnx PICTURE.ppm");

    check(pillion_connect(NULL, &client));
    check(pillion_client_load(client, argv[1], NULL, NULL, &model));

    // The picture goes straight into memory that the daemon reads.
    check(pillion_tensor_new(client, PILLION_FLOAT32, (int64_t[]){1, 3, SIDE, SIDE}, 4, &pixels));
    check(pillion_tensor_data(pixels, &planes, NULL));
    read_picture(argv[2], planes);

    check(pillion_request_new(model, &request));
    check(pillion_request_input(request, "pixels", pixels));
    check(pillion_request_infer(request, &result));

    check(pillion_result_data(result, "logits", PILLION_FLOAT32, &logits, &count));
    check(pillion_model_metadata(model, "labels", &labels));
    print_top(logits, count, labels);

    pillion_result_free(result);
    pillion_request_free(request);
    pillion_tensor_free(pixels);
    pillion_model_free(model);
    pillion_client_free(client);
    return 0;
}
