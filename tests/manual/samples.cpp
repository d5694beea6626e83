// The samples of docs/cpp.md, with the names that they assume. The argument says which to run.
#include <algorithm>
#include <functional>
#include <iostream>
#include <pillion.hpp>
#include <string>
#include <vector>

int main(int, char **arguments) {
    std::string role = arguments[1];
    if (role == "call") {
#include "docs/cpp.md#a-call cpp"
        return 0;
    }
    auto client = pillion::connect();
    if (role == "negate") {
#include "docs/cpp.md#providers cpp"
    } else if (role == "countdown") {
        pillion::Offer offer;
        offer.input<std::int64_t>("n", {1}).output<std::int64_t>("left", {1}).streams();
        auto provider = client.provide("countdown", offer);
#include "docs/cpp.md#providers cpp 2"
    } else {
        auto request = client.model("countdown").request();
        request.input("n", {1}, std::vector<std::int64_t>{3});
#include "docs/cpp.md#providers cpp 3"
    }
}
