#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace reprise {

/// Kernels that each do the work of the same operators.
struct Fusion {
  /// Such as "aten::add", in their order.
  std::vector<std::string> operators{};
  std::size_t kernels = 0;
  /// "cuBLASLt" or "cuDNN". Empty for a generated kernel.
  std::string library{};
};

/// An operator that runs on the host in each call, between two graphs.
struct Break {
  /// Such as "aten::index", with the operator in it that is the cause.
  std::string name{};
  std::string cause{};
  /// It makes the host wait, and what it gives the host selects the graph that comes next.
  bool guarded = false;
};

/// Where a graph's generated kernels, the verdicts of their checks, and its timings have come from.
struct StoreUse {
  /// The entries that were read from the folder of the kernel store.
  std::size_t read = 0;
  /// The entries that this process had to make, and the reasons for that.
  std::size_t made = 0;
  std::vector<std::string> reasons{};
};

/// What a capture made, tuned and measured.
struct Report {
  /// Nodes of the graph, the copy kernels included.
  std::size_t nodes = 0;
  /// Nodes on the longest path through it.
  std::size_t longest_path = 0;
  /// Nodes that came from no operator, such as raw launches.
  std::size_t unattributed_nodes = 0;
  /// Memset and memcpy nodes that became kernel nodes.
  std::size_t converted_nodes = 0;
  /// Device memory reserved by the graph's pool, which the graphs of a `Graphed` share.
  std::size_t pool_bytes = 0;
  /// Of the buffers that inputs are copied to.
  std::size_t staging_bytes = 0;
  /// False where NVRTC could not be loaded, and plain copies serve.
  bool staging_kernels = false;
  /// A replay was compared with an eager run.
  bool verified = false;
  bool overlapped = false;
  /// The kernels on the critical path have a higher priority.
  bool prioritized = false;
  /// The typical latency of a call in each form, where it was timed.
  std::optional<double> chain_us{};
  std::optional<double> overlapped_us{};
  /// What stood in the way of overlap.
  std::vector<std::string> blockers{};
  /// Checks that were skipped, and the like.
  std::vector<std::string> notes{};
  /// What was fused into what. Why something was not is among the notes.
  std::vector<Fusion> fusions{};
  /// Operators whose results nothing reads, and which the graph leaves out.
  std::size_t dropped_operators = 0;
  /// The typical latency of a call in the chain before and after that, where it was timed.
  std::optional<double> unfused_us{};
  std::optional<double> fused_us{};
  /// Generated kernels use a call's own tensors, in place of a copy node.
  bool folded_inputs = false;
  bool folded_outputs = false;
  /// Some kernels round otherwise than libtorch's.
  bool fast = false;
  /// With `freeze`: the operators that run only when their tensors have changed, the weights that
  /// are kept in another layout, and the memory for both.
  std::size_t frozen_operators = 0;
  std::size_t frozen_weights = 0;
  std::size_t frozen_bytes = 0;
  /// In their order.
  std::vector<Break> breaks{};
  /// Always 0, since no call copies state in order to be undone.
  std::size_t saved_bytes = 0;
  /// How many `while_loop`s and `cond`s the device decides.
  std::size_t loops = 0;
  std::size_t conds = 0;
  /// Eager calls do not repeat their own bits, as when an operator adds with atomics. A replay then
  /// equals an eager call only up to rounding.
  bool eager_varies = false;
  /// This is the plain graph, and an optimized one is on its way to replace it.
  bool optimizing = false;
  StoreUse store{};
};

namespace detail {

/// Appends those of the `texts` that `all` lacks.
inline void add_new(std::vector<std::string>& all, const std::vector<std::string>& texts) {
  for (const std::string& text : texts) {
    if (std::ranges::count(all, text) == 0) all.push_back(text);
  }
}

/// Makes `all` describe the graph of `next` too, which the same call launches later.
inline void append(Report& all, const Report& next) {
  for (const auto count :
       {&Report::nodes, &Report::longest_path, &Report::unattributed_nodes,
        &Report::converted_nodes, &Report::staging_bytes, &Report::dropped_operators,
        &Report::frozen_operators, &Report::frozen_weights, &Report::frozen_bytes, &Report::loops,
        &Report::conds}) {
    all.*count += next.*count;
  }
  for (const auto any : {&Report::overlapped, &Report::prioritized, &Report::fast,
                         &Report::eager_varies, &Report::optimizing})
    all.*any = all.*any || next.*any;
  for (const auto time :
       {&Report::chain_us, &Report::overlapped_us, &Report::unfused_us, &Report::fused_us}) {
    if (next.*time) all.*time = (all.*time).value_or(0) + *(next.*time);
  }
  add_new(all.blockers, next.blockers);
  add_new(all.notes, next.notes);
  add_new(all.store.reasons, next.store.reasons);
  all.store.read += next.store.read;
  all.store.made += next.store.made;
  all.verified = all.verified && next.verified;
  all.pool_bytes = std::max(all.pool_bytes, next.pool_bytes);
  all.fusions.insert(all.fusions.end(), next.fusions.begin(), next.fusions.end());
}

}  // namespace detail

inline std::ostream& operator<<(std::ostream& out, const Report& report) {
  const auto tenths = [](double value) { return std::round(value * 10) / 10; };
  const auto mib = [&](std::size_t bytes) { return tenths(static_cast<double>(bytes) / 1048576); };
  out << "graph:    " << report.nodes << " nodes, " << report.longest_path
      << " on the longest path";
  if (report.unattributed_nodes > 0) out << ", " << report.unattributed_nodes << " unattributed";
  if (report.converted_nodes > 0) out << ", " << report.converted_nodes << " turned into kernels";
  out << "\nmemory:   " << mib(report.pool_bytes) << " MiB pool, " << mib(report.staging_bytes)
      << " MiB staging\nstaging:  "
      << (report.staging_kernels ? "copy kernels inside the graph" : "plain copies")
      << (report.folded_inputs ? ", inputs read in place" : "")
      << (report.folded_outputs ? ", outputs written in place" : "")
      << "\nverified: " << (report.verified ? "yes" : "no")
      << "\noverlap:  " << (report.overlapped ? "on" : "off")
      << (report.prioritized ? ", with priorities" : "");
  if (report.chain_us && report.overlapped_us) {
    out << " (chain " << tenths(*report.chain_us) << " us, overlapped "
        << tenths(*report.overlapped_us) << " us)";
  }
  if (report.fast) out << "\nnumerics: fast";
  if (report.frozen_operators + report.frozen_weights > 0) {
    out << "\nfrozen:   " << report.frozen_operators << " operators, " << report.frozen_weights
        << " weights in another layout, " << mib(report.frozen_bytes) << " MiB";
  }
  std::size_t operators = 0;
  std::size_t kernels = 0;
  for (const Fusion& fusion : report.fusions) {
    operators += fusion.kernels * fusion.operators.size();
    kernels += fusion.kernels;
  }
  if (kernels > 0 || report.dropped_operators > 0 || report.unfused_us) {
    out << "\nfusion:   " << operators << " operators in " << kernels << " kernels";
    if (report.dropped_operators > 0) out << ", " << report.dropped_operators << " dropped";
    if (report.unfused_us && report.fused_us) {
      out << " (unfused " << tenths(*report.unfused_us) << " us, fused " << tenths(*report.fused_us)
          << " us)";
    }
  }
  for (const Fusion& fusion : report.fusions) {
    out << "\n  " << fusion.kernels << " x";
    for (const std::string& name : fusion.operators) {
      out << ' ' << (name.starts_with("aten::") ? name.substr(6) : name);
    }
    if (!fusion.library.empty()) out << " (" << fusion.library << ')';
  }
  if (report.loops + report.conds > 0)
    out << "\ncontrol:  " << report.loops << " x while_loop, " << report.conds << " x cond";
  if (report.optimizing) out << "\nstep:     plain, while the optimized graph is being made";
  if (report.store.read + report.store.made > 0)
    out << "\nstore:    " << report.store.read << " read, " << report.store.made << " made anew";
  for (const std::string& reason : report.store.reasons) out << "\n  because " << reason;
  for (const Break& each : report.breaks) out << "\nbreak:    " << each.name << ' ' << each.cause;
  for (const std::string& blocker : report.blockers) out << "\nblocker:  " << blocker;
  for (const std::string& note : report.notes) out << "\nnote:     " << note;
  return out << '\n';
}

}  // namespace reprise
