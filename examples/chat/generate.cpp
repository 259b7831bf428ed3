// Answers each line of token ids on standard input with a line of ids: generate END_TOKEN

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <iterator>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "smollm2.hpp"

using Model = packager::models::smollm2;
using Tokens = std::vector<std::int64_t>;

constexpr int most_tokens = 256; // of an answer

// Adds the tokens to the KV cache, in pieces if they are more than one run takes.
static std::int64_t next_token(Model &model, const Tokens &tokens) {
    constexpr std::size_t longest = smollm2_INPUT_0_MAX_ELEMENTS;
    std::int64_t best = 0;
    for (std::size_t start = 0; start < tokens.size(); start += longest) {
        const std::size_t size = std::min(longest, tokens.size() - start);
        const std::int64_t count = static_cast<std::int64_t>(size), past = model.state_length();
        Tokens mask(static_cast<std::size_t>(past + count), 1), positions(size);
        std::iota(positions.begin(), positions.end(), past);
        auto [logits] = model.run({&tokens[start], size, {1, count}}, {mask, {1, past + count}},
                                  {positions, {1, count}});
        const auto last_row = logits.end() - logits.shape().back();
        best = std::max_element(last_row, logits.end()) - last_row;
    }
    return best;
}

int main(int argc, char **argv) try {
    if (argc != 2) throw std::runtime_error("give the id of the token that ends an answer");
    const std::int64_t end = std::stoll(argv[1]);
    Model model;
    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream words(line);
        const Tokens prompt{std::istream_iterator<std::int64_t>(words), {}};
        if (prompt.empty() || !words.eof()) throw std::runtime_error("a line is no list of ids");
        std::int64_t token = next_token(model, prompt);
        for (int n = 0; n < most_tokens && token != end; n++) {
            std::cout << token << ' ' << std::flush;
            token = next_token(model, {token});
        }
        std::cout << std::endl;
    }
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
