// Prints the digit that each line of standard input shows. A line starts with 64 pixels.

#include <algorithm>
#include <array>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "digits.hpp"

using Image = std::array<float, digits_INPUT_0_ELEMENTS>;

static Image parse(std::string line) {
    std::replace(line.begin(), line.end(), ',', ' ');
    std::istringstream numbers(line);
    Image image;
    for (float &pixel : image)
        if (!(numbers >> pixel)) throw std::runtime_error("a line has fewer than 64 pixels");
    return image;
}

int main() try {
    packager::models::digits model;
    for (std::string line; std::getline(std::cin, line);) {
        auto [scores] = model.run(parse(line));
        std::cout << std::max_element(scores.begin(), scores.end()) - scores.begin() << '\n';
    }
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
