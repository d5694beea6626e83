// The C++ contender of the `clients` case. tests/bench/src/clients.rs gives the protocol.
#include <iostream>
#include <pillion.hpp>

int main(int argc, char **) {
    auto client = pillion::connect();
    auto request = client.model("noop").request();
    request.input("input", client.tensor<float>({1, 4}));
    auto prepared = request.prepare();

    for (std::size_t calls; std::cin >> calls;) {
        std::vector<std::chrono::nanoseconds> times(calls);
        for (auto &time : times) {
            auto started = std::chrono::steady_clock::now();
            argc > 1 ? prepared.run_in_place() : void(request.infer());
            time = std::chrono::steady_clock::now() - started;
        }
        for (auto time : times) std::cout << time.count() << ' ';
        std::cout << std::endl;
    }
}
