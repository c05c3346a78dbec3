#pragma once

// What does the work of an operator without making the host wait.

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace reprise::detail {

/// The remedy for the first operator in `subject` that has one of its own.
[[gnu::cold]] inline std::string_view substitute_for(std::string_view subject) {
  // Each row is for the names that start so. Those that end in a space are whole ones.
  using Row = std::pair<std::string_view, std::string_view>;
  static constexpr auto rows = std::to_array<Row>({
      {"nonzero", "use nonzero_static, whose result has a fixed size"},
      {"argwhere", "use nonzero_static, whose result has a fixed size"},
      {"where", "use nonzero_static, or the at::where that has three arguments"},
      {"masked_select", "keep the shape with at::where, or gather with nonzero_static"},
      {"index ", "keep the shape with at::where, or index with nonzero_static of the mask"},
      {"index_put", "use at::where, or masked_scatter_"},
      {"masked_fill", "use at::where, which takes the value from the device"},
      {"index_fill", "use index_put_ or scatter_, which take the value from the device"},
      {"linalg_solve ", "use linalg_solve_ex, which leaves its check on the device"},
      {"linalg_inv ", "use linalg_inv_ex, which leaves its check on the device"},
      {"inverse", "use linalg_inv_ex, which leaves its check on the device"},
      {"linalg_cholesky ", "use linalg_cholesky_ex, which leaves its check on the device"},
      {"cholesky ", "use linalg_cholesky_ex, which leaves its check on the device"},
      {"linalg_lu_factor ", "use linalg_lu_factor_ex, which leaves its check on the device"},
      {"equal", "keep eq(a, b).all() on the device, and choose with at::where"},
      {"allclose", "keep isclose(a, b).all() on the device, and choose with at::where"},
      {"is_nonzero", "choose on the device with at::where or reprise::cond"},
      {"item",
       "compute with the 0-dim tensor, and choose on the device with at::where or reprise::cond"},
      {"normal", "write mean + std * randn_like(std)"},
      {"bincount", "use scatter_add_ into zeros of a fixed size"},
      {"histc", "give it `min` and `max`"},
      {"repeat_interleave", "give it `output_size`"},
      {"one_hot", "give it `num_classes`"},
      {"unique", "sort, and mask the elements that equal their neighbours"},
      {"_unique", "sort, and mask the elements that equal their neighbours"},
      {"ctc_loss", "give it the lengths as CPU tensors or lists"},
      {"cross_entropy_loss",
       "leave out `weight` or `label_smoothing`, or reduce the losses yourself"},
      {"to ", "compute on the device, and download only what the body returns"},
      {"copy_",
       "download into a new tensor that the body returns, or with non_blocking into a pinned one"},
  });
  constexpr std::string_view space = "aten::";
  for (auto at = subject.find(space); at != std::string_view::npos; at = subject.find(space)) {
    subject.remove_prefix(at + space.size());
    const std::string_view name = subject.substr(0, subject.find_first_of(" )"));
    const auto* const row = std::find_if(rows.begin(), rows.end(), [&](const Row& each) {
      const std::string_view key = each.first;
      return key.ends_with(' ') ? name == key.substr(0, key.size() - 1) : name.starts_with(key);
    });
    if (row != rows.end()) return row->second;
  }
  return "keep the value on the device, with at::where, a mask or a result of fixed size, or move "
         "the call out of the body or into reprise::eagerly";
}

}  // namespace reprise::detail
