// Several cameras, each a process of its own, share one ResNet and its batches.
//
//   cmake -B build && cmake --build build
//   build/cameras resnet18.onnx 4
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <pillion.hpp>
#include <sstream>
#include <system_error>

namespace {

constexpr int side = 224, frames = 6, slots = 2;
constexpr std::size_t frame_values = 3 * side * side, frame_bytes = frame_values * sizeof(float);

// Stands for a sensor: stripes that drift, and are wider for each camera.
void capture(int camera, int frame, float *pixels) {
    for (std::size_t at = 0; at < frame_values; ++at) {
        pixels[at] = 2 * std::sin(float(at % side + frame) / float(1 + 3 * camera));
    }
}

// Stands for the buffers of a capture driver. They last as long as the process.
float *map_capture_buffers() {
    int file = memfd_create("frames", MFD_CLOEXEC);
    void *start =
        file < 0 || ftruncate(file, slots * frame_bytes) < 0
            ? MAP_FAILED
            : mmap(nullptr, slots * frame_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "frames");
    return static_cast<float *>(start);
}

const char *gpu_for(const pillion::Model &model) {
    if (model.engine() == "migraphx") return "hip:0";
    return model.engine() == "onnxruntime-cuda" ? "cuda:0" : nullptr;
}

std::string best_label(const pillion::Model &model, const pillion::Result &result) {
    auto logits = result.span<float>("logits");
    auto best = std::max_element(logits.begin(), logits.end()) - logits.begin();
    std::istringstream labels(model.metadata("labels"));
    std::string label;
    while (best-- >= 0) std::getline(labels, label);
    return label;
}

void run_camera(int camera, const char *path) {
    auto client = pillion::connect(nullptr, "camera-" + std::to_string(camera));
    // All who load the same file with the same settings get one copy of the model, and one queue.
    auto model = client.load(path, nullptr, "max_batch = 4\nmax_wait = '20ms'\nfallback = false");

    const char *gpu = gpu_for(model);
    float *buffers = map_capture_buffers();
    auto ring = gpu ? client.region(gpu, slots * frame_bytes)
                    : client.region_from_pointer(nullptr, buffers, slots * frame_bytes);

    auto request = model.request();
    auto send = [&](int frame) {
        std::size_t slot = frame % slots;
        float *pixels = buffers + slot * frame_values;
        capture(camera, frame, pixels);
        // A decoder on the GPU would write to ring.data() itself, and use request.after_stream.
        if (gpu) ring.write(slot * frame_bytes, pixels, frame_bytes);
        request.input("pixels", ring.tensor<float>(slot * frame_bytes, {1, 3, side, side}));
        return request.submit();
    };

    // One slot is captured into while the daemon reads the other.
    auto next = send(0);
    for (int frame = 0; frame < frames; ++frame) {
        auto pending = std::move(next);
        if (frame + 1 < frames) next = send(frame + 1);
        auto result = pending.wait();
        std::printf("camera %d, frame %d: %s (from %s, batch of %zu)\n", camera, frame,
                    best_label(model, result).c_str(), gpu ? gpu : "the host",
                    result.stats().batch_size);
        std::fflush(stdout);
    }
}

} // namespace

int main(int argc, char **argv) {
    int cameras = argc == 3 ? std::atoi(argv[2]) : 0;
    if (cameras < 1 || cameras > 64) {
        std::fputs("usage: cameras MODEL.onnx COUNT, with 1 to 64 cameras\n", stderr);
        return 2;
    }
    for (int camera = 0; camera < cameras; ++camera) {
        if (fork() != 0) continue;
        try {
            run_camera(camera, argv[1]);
            return 0;
        } catch (const std::exception &error) {
            std::fprintf(stderr, "camera %d: %s\n", camera, error.what());
            return 1;
        }
    }
    for (int status; wait(&status) > 0;) cameras -= status == 0;
    return cameras == 0 ? 0 : 1;
}
