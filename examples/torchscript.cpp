// Captures any TorchScript file, and compares replay with eager on 100 random inputs.
#include <torch/cuda.h>
#include <torch/script.h>

#include <charconv>
#include <filesystem>
#include <iostream>
#include <reprise/reprise.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Tensors = std::vector<at::Tensor>;

constexpr auto usage = R"(usage: torchscript FILE SHAPE[:DTYPE[:LIMIT]]...
Give one SHAPE for each argument of the model's forward(). DTYPE is float32 unless given. Floats are
drawn from a normal distribution, integers from 0 up to but excluding LIMIT (default: 2).

  torchscript resnet50.pt 1x3x224x224
  torchscript bert.pt 1x128:int64:30522 1x128:int64
)";

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument{c10::str(parts...)};
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

/// One argument of the model, as the command line describes it.
struct Input {
  explicit Input(const std::string& text) {
    const auto positive = [&](const std::string& digits) {
      int64_t number = 0;
      const auto* end = digits.data() + digits.size();
      if (std::from_chars(digits.data(), end, number).ptr != end || number <= 0) {
        refuse("in `", text, "`, `", digits, "` is not a positive integer");
      }
      return number;
    };
    const auto parts = split(text, ':');
    for (const auto& extent : split(parts[0], 'x')) shape.push_back(positive(extent));
    if (parts.size() > 1) {
      const auto& dtypes = c10::getStringToDtypeMap();
      if (!dtypes.contains(parts[1])) refuse("in `", text, "`, `", parts[1], "` is not a dtype");
      dtype = dtypes.at(parts[1]);
    }
    if (parts.size() > (is_integer() ? 3U : 2U)) refuse("`", text, "` has too many parts");
    if (parts.size() > 2) limit = positive(parts[2]);
  }

  [[nodiscard]] bool is_integer() const { return at::isIntegralType(dtype, /*includeBool=*/true); }

  [[nodiscard]] at::Tensor random(at::Device device) const {
    const auto options = at::device(device).dtype(dtype);
    return is_integer() ? at::randint(limit, shape, options) : at::randn(shape, options);
  }

  std::vector<int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  int64_t limit = 2;
};

/// Appends the tensors of `value`, however they are nested.
void collect(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const auto& each : value.toTupleRef().elements()) collect(each, tensors);
  } else if (value.isList()) {
    for (const auto& each : value.toListRef()) collect(each, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& each : value.toGenericDict()) collect(each.value(), tensors);
  } else if (!value.isNone()) {
    refuse("the model returns a host value (", value.tagKind(), "); a graph can give only tensors");
  }
}

torch::jit::Module load(const std::string& path, size_t inputs) {
  if (!std::filesystem::is_regular_file(path)) refuse("there is no file ", path);
  torch::jit::Module model;
  try {
    // Naming a device here would also move the model's CPU scalars, and reading those would sync.
    model = torch::jit::load(path);
  } catch (const c10::Error& error) {
    refuse(path, " cannot be loaded as TorchScript: ", error.what_without_backtrace());
  }
  const auto& schema = model.get_method("forward").function().getSchema();
  const auto& all = schema.arguments();  // The first is `self`.
  if (inputs >= all.size() || (inputs + 1 < all.size() && !all[inputs + 1].default_value())) {
    refuse("the number of shapes, ", inputs, ", does not fit ", schema);
  }
  return model;
}

int run(const std::string& path, const std::vector<Input>& inputs) {
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const at::NoGradGuard no_grad;
  auto model = load(path, inputs.size());
  model.to(device);
  model.eval();

  const auto body = [&](const Tensors& in) {
    Tensors out;
    collect(model.forward({in.begin(), in.end()}), out);
    return out;
  };
  const auto random_inputs = [&] {
    Tensors in;
    for (const auto& input : inputs) in.push_back(input.random(device));
    return in;
  };

  if (device.is_cpu()) {
    const auto obstacles = reprise::check(body, random_inputs());
    std::cout << "No GPU, so no graph was made. Obstacles to capture: " << obstacles.size() << '\n';
    for (const auto& obstacle : obstacles) std::cout << "  " << obstacle << '\n';
    return obstacles.empty() ? 0 : 1;
  }

  auto exec = reprise::capture(body, random_inputs());
  if (!exec) {
    std::cerr << exec.error() << '\n';
    return 1;
  }
  std::cout << exec->report() << '\n';

  constexpr int trials = 100;
  int equal = 0, identical = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const auto in = random_inputs();
    const auto replayed = reprise::or_throw((*exec)(in));
    const auto eager = body(in);
    const auto within = [&](double tolerance) {
      return std::ranges::equal(replayed, eager, [&](const auto& a, const auto& b) {
        return a.allclose(b, tolerance, tolerance, /*equal_nan=*/true);
      });
    };
    equal += within(1e-5) ? 1 : 0;
    identical += within(0) ? 1 : 0;
  }
  std::cout << "Replay equals eager on " << equal << " of " << trials << " inputs (" << identical
            << " exactly).\n";
  return equal == trials ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.size() == 1 && args[0] == "--help") {
    std::cout << usage;
    return 0;
  }
  if (args.size() < 2) refuse("a file and at least one shape are needed");
  return run(args[0], std::vector<Input>(args.begin() + 1, args.end()));
} catch (const std::invalid_argument& error) {
  std::cerr << error.what() << "\n\n" << usage;
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
