// Providers, streams and pipelines through pillion.hpp.
#include <array>
#include <future>
#include <pillion.hpp>
#include <thread>

#include "throws.hpp"

#if __cplusplus >= 202002L
static_assert(std::ranges::input_range<pillion::Stream>);
#endif

using pillion::Batch;

// Serves on a thread while it lives.
class Server {
public:
    template <class Serve>
    Server(pillion::Provider provider, Serve serve)
        : provider_(std::move(provider)), thread_(serve, std::cref(provider_)) {}
    ~Server() {
        provider_.stop();
        thread_.join();
    }

private:
    pillion::Provider provider_;
    std::thread thread_;
};

static pillion::Request with(const pillion::Model &model, std::int32_t number) {
    return std::move(model.request().input("n", {1}, std::array{number}));
}

static void spell(Batch &batch) {
    auto numbers = batch.span<std::int32_t>("n");
    assert(batch.data<std::int32_t>("n") == numbers.data());
    std::vector<std::string> words;
    for (std::int32_t number : numbers) {
        if (number == -1) throw pillion::InvalidRequest("too small");
        if (number == -2) throw std::out_of_range("far too small");
        if (number == -3) throw number;
        if (number == -4) batch.span<float>("n");
        if (number == -5) pillion::connect().model("absent");
        words.push_back(std::to_string(number));
    }
    batch.output_strings("word", batch.shape("n"), {words.begin(), words.end()});
}

static void exceptions_reach_the_caller(const pillion::Model &model) {
    throws<pillion::InvalidRequest>("too small", [&] { with(model, -1).infer(); });
    throws<pillion::ModelError>("far too small", [&] { with(model, -2).infer(); });
    throws<pillion::ModelError>("no std::exception", [&] { with(model, -3).infer(); });
    throws<pillion::ModelError>("holds int32", [&] { with(model, -4).infer(); });
    throws<pillion::ModelError>("NotFound: ", [&] { with(model, -5).infer(); });
    auto result = with(model, 42).infer();
    auto word = result.tensor("word");
    assert(word.string(0) == "42" && result.steps().empty() && !model.streams());
}

// Counts down to 1, or with a negative number fails at its second part.
class Countdown {
public:
    Countdown(std::int32_t from, std::promise<void> &closed) : next_(from), closed_(closed) {}
    Countdown(Countdown &&) = delete;
    ~Countdown() {
        if (next_ > 1000) closed_.set_value();
    }
    bool operator()(Batch &part) {
        if (next_ < -1) throw std::runtime_error("below zero");
        if (next_ == 0) return false;
        part.output<std::int32_t>("n", {1})[0] = next_--;
        return true;
    }

private:
    std::int32_t next_;
    std::promise<void> &closed_;
};

static void streams_are_ranges(const pillion::Model &model, std::future<void> closed) {
    assert(model.streams());
    std::vector<pillion::Result> parts;
    for (auto &part : with(model, 3).stream(2)) parts.push_back(std::move(part));
    assert(parts.size() == 3);
    for (int at = 0; at < 3; ++at) assert(parts[at].span<std::int32_t>("n")[0] == 3 - at);

    for (auto &part : with(model, 1000000).stream(2)) {
        if (part.span<std::int32_t>("n")[0] == 999990) break;
    }
    closed.wait();

    auto failing = with(model, -1).stream(2);
    assert(failing.wait_for(pillion::forever) && failing.is_ready() && failing.next());
    throws<pillion::ModelError>("below zero", [&] { failing.next(); });
    assert(!failing.next());
    throws<pillion::ModelError>("unlucky", [&] { with(model, 13).stream(1).next(); });
}

static void a_pipeline_fans_out(const pillion::Client &client) {
    auto model = client.load_pipeline("launch", R"(
        inputs = ["n"]
        outputs = { words = "all.words" }
        [steps]
        countdown = { inputs = { n = "n" } }
        spell = { inputs = { n = "countdown.n" } }
        all = { collect = { words = "spell.word" } }
    )");
    auto result = with(model, 3).infer();
    auto words = result.tensor("words");
    assert(words.shape() == pillion::Shape{3} && words.string(0) == "3" && words.string(2) == "1");
    std::size_t runs = 0;
    for (const pillion::Step &step : result.steps()) {
        if (step.name == "spell" && step.stats.batch_size >= 1) runs += step.runs;
    }
    assert(runs == 3);
}

int main() {
    auto client = pillion::connect();
    pillion::Offer words, numbers;
    words.input<std::int32_t>("n", {-1}).output("word", PILLION_BYTES, {-1});
    Server speller(client.provide("spell", words.settings("max_batch = 4").device(nullptr)),
                   [](const pillion::Provider &provider) { provider.serve(spell); });

    std::promise<void> closed;
    auto open = [&](Batch &request) {
        std::int32_t from = request.span<std::int32_t>("n")[0];
        if (from == 13) throw std::runtime_error("unlucky");
        return Countdown(from, closed);
    };
    numbers.streams().input<std::int32_t>("n", {1}).output<std::int32_t>("n", {-1});
    Server counter(client.provide("countdown", numbers),
                   [&](const pillion::Provider &provider) { provider.serve_streams(open); });

    exceptions_reach_the_caller(client.model("spell"));
    streams_are_ranges(client.model("countdown"), closed.get_future());
    a_pipeline_fans_out(client);
}
