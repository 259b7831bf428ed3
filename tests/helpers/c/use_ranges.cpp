// Runs `spans`, which is ranged_model.py's. Compile with -include for another model's header.
#include <iostream>

#include "spans.hpp"

template <class Call> static void refused(Call call) {
    try {
        call();
    } catch (const packager::Error &error) {
        std::cout << error.what() << '\n';
    }
}

int main() {
    const packager::models::spans model;
    std::vector<float> old(12), x(16), bias{1, 2, 3, 4}, joined(28), pairs(16), doubled(4);
    const packager::Span<const float> past{old, {1, 3, 4}}, next{x, {1, 4, 4}};
    auto [first, second, third] = model.run(past, next, next, bias);
    if (first.shape() != packager::Shape{1, 7, 4} || second.size() != 16 || third[3] != 8) return 1;
    model.run_into(past, next, next, bias, joined, pairs, doubled);
    if (!std::equal(first.begin(), first.end(), joined.begin())) return 2;
    if (model.output_shapes(first = packager::Tensor<float>({1, 0, 4}), next, next, bias)[0][1] != 4)
        return 3;

    refused([&] { model.run(past, x, next, bias); });
    refused([&] { model.run(past, {x, {1, 6, 4}}, next, bias); });
    refused([&] { model.run(past, next, next, x); });
    refused([&] { model.run(past, past, past, bias); });
    refused([&] { model.run_into(past, next, next, bias, pairs, joined, doubled); });
}
