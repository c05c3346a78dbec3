// Reads the requests and answers that a Python script has stored beside an exported model.
#pragma once

#include <torch/serialize.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

using NamedTensors = std::map<std::string, at::Tensor>;

/// `file` is what Python's `torch.save` has made of a list of dicts of tensors.
inline std::vector<NamedTensors> load_answers(const std::filesystem::path& file) {
  std::vector<char> bytes(std::filesystem::file_size(file));
  std::ifstream{file, std::ios::binary}.read(bytes.data(), std::ssize(bytes));
  const c10::IValue list = torch::pickle_load(bytes);
  std::vector<NamedTensors> answers;
  for (const c10::IValue& dict : list.toListRef()) {
    NamedTensors& tensors = answers.emplace_back();
    for (const auto& entry : dict.toGenericDict()) {
      tensors.emplace(entry.key().toStringRef(), entry.value().toTensor());
    }
  }
  return answers;
}
