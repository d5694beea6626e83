// pillion.hpp, after dlpack.h. The C tests include the two the other way round.
#include <dlpack/dlpack.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <pillion.hpp>

#include "throws.hpp"

#if __cplusplus >= 202002L
#include <span>
static_assert(std::is_convertible_v<pillion::Span<float>, std::span<float>>);
#endif

using namespace std::chrono_literals;

static pillion::Result call_with_a_client_of_its_own() {
    auto model = pillion::connect().load("double.onnx");
    return model.request().input("x", {1, 3}, std::vector<float>{1, 2, 3}).infer();
}

static void describes(const pillion::Client &client) {
    auto model = client.load("pair.onnx", std::string("p"), "max_batch = 5");
    assert(model.name() == "p" && model.engine() == "onnxruntime" && model.max_batch() == 5);
    assert(model.inputs().size() == 2 && model.outputs()[1].name == "mixed");
    assert(model.outputs()[1].shape == (pillion::Shape{-1, 2}) && model.metadata_keys().empty());
    assert(!client.load("builtin:identity").inputs()[0].shape);
    assert(client.status().find("wrapper-test") != std::string::npos);
    client.unload("p");
    throws<pillion::NotFound>("NotFound: ", [&] { client.model("p"); });
    throws<pillion::InvalidRequest>("NUL", [&] { client.model(std::string("p\0q", 3)); });
}

static void uses_memory_in_place(const pillion::Client &client) {
    int fd = memfd_create("frames", 0);
    assert(ftruncate(fd, 4096) == 0);
    auto *memory =
        static_cast<float *>(mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    auto x = client.tensor_from_dlpack(client.tensor<float>({1, 4}).to_dlpack());
    for (float &value : x.span<float>()) value = 21;
    auto request = client.load("double.onnx").request();
    request.input("x", x).output("y", client.region_from_fd(fd, 0, 64).tensor<float>(0, {1, 4}));
    request.latest_only().latest_only("camera");
    assert(request.priority(1).timeout(pillion::forever).infer().stats().bytes_copied == 0);
    assert(memory[3] == 42 && !x.is_busy() && x.shape() == (pillion::Shape{1, 4}));

    throws<pillion::InvalidRequest>("holds", [&] { x.span<double>(); });
    auto moved = std::move(x);
    throws<pillion::InvalidRequest>("NULL", [&] { x.shape(); });
    throws<pillion::InvalidRequest>("moved", [&] { request.output("y", x); });
}

static void prepares(const pillion::Client &client) {
    auto x = client.tensor<float>({1, 1}), y = client.tensor<float>({1, 1});
    auto call = client.load("double.onnx").request().input("x", x).output("y", y).prepare();
    x.span<float>()[0] = 1;
    call.run_in_place();
    assert(y.span<float>()[0] == 2);
    x.span<float>()[0] = 2;
    auto result = call.run();
    assert(result.span<float>("y")[0] == 4);
    x.span<float>()[0] = 3;
    assert(call.submit().wait().stats().bytes_copied == 0 && y.span<float>()[0] == 6);
}

static void keeps_state(const pillion::Client &client) {
    auto model = client.load("running_sum.onnx", nullptr, "state = { sum = 'next' }");
    auto add = [](const pillion::Sequence &sequence, float x) {
        auto result = sequence.request().input("x", {1, 1}, std::array{x}).infer();
        return result.span<float>("y")[0];
    };
    auto from_zero = model.sequence();
    auto from_ten = model.request().input("sum", {1, 1}, std::array{10.0f}).start_sequence();
    assert(add(from_zero, 1) == 1 && add(from_ten, 1) == 11 && add(from_zero, 2) == 3);
    from_zero.close();
    throws<pillion::InvalidRequest>("closed", [&] { add(from_zero, 1); });
}

static void sends_byte_strings(const pillion::Client &client) {
    auto request = client.load("strings.onnx").request();
    request.input("text", client.tensor_from_strings({2}, {"a", "bc"}));
    auto twice = request.infer().tensor("twice");
    assert(twice.dtype() == PILLION_BYTES && twice.string(3) == "bc");
    throws<pillion::InvalidRequest>("1 strings", [&] { client.tensor_from_strings({2}, {"a"}); });
}

static void calls_end_early(const pillion::Client &client) {
    auto request = client.load("double.onnx", nullptr, "max_batch = 2\nmax_wait = '60s'").request();
    auto pending = request.input("x", {1, 1}, std::array{1.0f}).submit();
    assert(!pending.wait_for(1ms) && !pending.wait_for(-1s) && !pending.is_done());
    pending.cancel();
    throws<pillion::Cancelled>("cancelled", [&] { pending.wait(); });
    throws<pillion::DeadlineExceeded>("timeout", [&] { request.timeout(-1s).infer(); });
    assert(client.poll_fd() >= 0);
    client.close();
    throws<pillion::Error>("Unavailable", [&] { client.progress(); });
}

int main() {
    auto result = call_with_a_client_of_its_own();
    assert(result.span<float>("y").size() == 3 && result.span<float>("y")[2] == 6);
    assert(result.names() == std::vector<std::string>{"y"} &&
           result.stats().batch_reason == "idle");

    auto client = pillion::connect(nullptr, "wrapper-test", 30s);
    describes(client);
    uses_memory_in_place(client);
    prepares(client);
    keeps_state(client);
    sends_byte_strings(client);
    calls_end_early(client);
}
