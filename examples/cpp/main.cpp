// Causal attention over three tokens. Their scores are equal, so each gets the mean of the values
// up to its own.
#include <foveal/foveal.hpp>
#include <iostream>
#include <vector>

int main() {
  const std::vector<float> q(6, 1);
  const std::vector<float> k(6, 1);
  const std::vector<float> v{1, 10, 3, 30, 5, 50};
  std::vector<float> out(6);
  const auto view = [](const std::vector<float>& x) {
    // Batch, tokens, heads, channels.
    return foveal::Tensor::contiguous(x.data(), foveal::DType::f32, {1, 3, 1, 2});
  };

  try {
    foveal::attention({.q = view(q), .k = view(k), .v = view(v), .out = view(out), .causal = true});
  } catch (const foveal::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  std::cout << "out:";
  for (const float x : out) std::cout << ' ' << x;
  std::cout << '\n';
}
