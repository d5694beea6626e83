// A data loader as a streaming provider. It is fed keys, fetches their samples ahead in a thread,
// and yields batches of images and labels until the keys are used up.
//
//   cmake -B build && cmake --build build
//   build/source serve &
//   build/source read 100      # 100 samples
//   build/source read 100 3    # leaves after three batches
#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <deque>
#include <future>
#include <mutex>
#include <numeric>
#include <pillion.hpp>
#include <thread>

namespace {

constexpr std::int64_t side = 32;
constexpr std::size_t image_bytes = side * side * 3, batch_rows = 8, queued_batches = 4;

// Two UUIDs as text.
struct Key {
    std::string image, label;
};

struct Samples {
    std::vector<std::uint8_t> images;
    std::vector<std::int64_t> labels;
};

// Stands for a database. A record is made from the last digits of its UUID.
unsigned long look_up(const std::string &uuid) {
    if (uuid.size() != 36 || uuid.find_first_not_of("0123456789abcdef-") != uuid.npos) {
        throw pillion::InvalidRequest("expected a UUID, got \"" + uuid + "\"");
    }
    return std::stoul(uuid.substr(28), nullptr, 16);
}

// One stream's generator. Destroying it, as a reader that leaves does, ends its thread.
class Prefetcher {
public:
    // The keys are copied, since a batch lasts only for its call.
    explicit Prefetcher(const pillion::Batch &request) {
        for (std::int64_t row = 0, rows = request.shape("keys")[0]; row < rows; ++row) {
            keys_.push_back({std::string(request.string("keys", 2 * row)),
                             std::string(request.string("keys", 2 * row + 1))});
        }
        thread_ = std::thread(&Prefetcher::fetch_all, this);
    }

    ~Prefetcher() {
        {
            std::lock_guard lock(mutex_);
            is_closed_ = true;
        }
        changed_.notify_all();
        thread_.join();
        std::printf("its thread ended after %zu of %zu\n", fetched_, keys_.size());
        std::fflush(stdout);
    }

    bool operator()(pillion::Batch &part) {
        if (yielded_ == keys_.size()) return false;
        Samples samples = pop().get(); // Throws what the fetch threw.
        yielded_ += samples.labels.size();
        std::int64_t rows = samples.labels.size();
        auto images = part.output<std::uint8_t>("images", {rows, side, side, 3});
        auto labels = part.output<std::int64_t>("labels", {rows});
        std::copy(samples.images.begin(), samples.images.end(), images.begin());
        std::copy(samples.labels.begin(), samples.labels.end(), labels.begin());
        return true;
    }

private:
    Samples fetch(std::size_t first, std::size_t end) const {
        Samples samples;
        for (std::size_t at = first; at < end; ++at) {
            samples.images.insert(samples.images.end(), image_bytes, look_up(keys_[at].image) % 256);
            samples.labels.push_back(look_up(keys_[at].label) % 10);
        }
        return samples;
    }

    void fetch_all() {
        while (fetched_ < keys_.size()) {
            std::size_t end = std::min(fetched_ + batch_rows, keys_.size());
            std::packaged_task<Samples()> task([&] { return fetch(fetched_, end); });
            task();
            fetched_ = end;
            if (!push(task.get_future())) return;
        }
    }

    // Waits for room, and gives false once nobody will read.
    bool push(std::future<Samples> batch) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return is_closed_ || queue_.size() < queued_batches; });
        if (is_closed_) return false;
        queue_.push_back(std::move(batch));
        changed_.notify_all();
        return true;
    }

    std::future<Samples> pop() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return !queue_.empty(); });
        auto batch = std::move(queue_.front());
        queue_.pop_front();
        changed_.notify_all();
        return batch;
    }

    std::vector<Key> keys_;
    std::size_t fetched_ = 0, yielded_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::future<Samples>> queue_;
    bool is_closed_ = false;
    std::thread thread_;
};

void serve(const pillion::Client &client) {
    pillion::Offer offer;
    offer.streams().input("keys", PILLION_BYTES, {-1, 2});
    offer.output<std::uint8_t>("images", {-1, side, side, 3}).output<std::int64_t>("labels", {-1});
    // Never freed, since a signal may come at any time.
    static const auto &provider = *new pillion::Provider(client.provide("loader", offer));
    for (int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { provider.stop(); });
    std::puts("offered");
    std::fflush(stdout);
    provider.serve_streams([](pillion::Batch &request) { return Prefetcher(request); });
}

void read(const pillion::Client &client, unsigned samples, unsigned batches) {
    std::vector<std::string> uuids;
    for (unsigned sample = 0; sample < samples; ++sample) {
        for (unsigned table : {1, 2}) {
            char uuid[37];
            std::snprintf(uuid, sizeof uuid, "%08x-0000-4000-8000-%012x", table, sample);
            uuids.push_back(uuid);
        }
    }
    auto keys = client.tensor_from_strings({samples, 2}, {uuids.begin(), uuids.end()});
    for (auto &part : client.model("loader").request().input("keys", keys).stream(2)) {
        auto images = part.span<std::uint8_t>("images");
        auto labels = part.span<std::int64_t>("labels");
        std::printf("label/brightness:");
        for (std::size_t row = 0; row < labels.size(); ++row) {
            auto image = images.begin() + row * image_bytes;
            std::size_t sum = std::accumulate(image, image + image_bytes, std::size_t{0});
            std::printf(" %d/%zu", int(labels[row]), sum / image_bytes);
        }
        std::puts("");
        if (--batches == 0) break;
    }
}

} // namespace

int main(int argc, char **argv) try {
    std::vector<std::string> words(argv + 1, argv + argc);
    if (argc == 2 && words[0] == "serve") {
        serve(pillion::connect(nullptr, "loader", std::chrono::seconds(30)));
    } else if ((argc == 3 || argc == 4) && words[0] == "read") {
        read(pillion::connect(), std::stoul(words[1]), argc == 4 ? std::stoul(words[2]) : -1);
    } else {
        std::fputs("usage: source serve | source read SAMPLES [BATCHES]\n", stderr);
        return 2;
    }
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "source: %s\n", error.what());
    return 1;
}
