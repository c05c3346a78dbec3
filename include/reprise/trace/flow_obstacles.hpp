#pragma once

// What a graph cannot have in a loop or a `cond`. `construct` is the name of either.

#include <string>
#include <string_view>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

[[gnu::cold]] inline Obstacle flow_on_host(std::string_view construct, const std::string& field,
                                           c10::Device device) {
  return {Errc::host_tensor, c10::str("in ", construct, ", ", field, " is not on ", device),
          "the device runs it without the host, so move that tensor to the device"};
}

[[gnu::cold]] inline Obstacle branches_disagree(const std::string& difference) {
  return {Errc::invalid_argument, "the branches of reprise::cond disagree: " + difference,
          "the rest of the graph serves both, so return the same structure, shapes and dtypes from "
          "each"};
}

inline std::string without_remedy(const Error& error) {
  return error.message().substr(0, error.message().find(';'));
}

/// `change` is one of the `differences` between two iterations.
[[gnu::cold]] inline Obstacle step_changes(const Error& change) {
  return {Errc::host_value_changes,
          "the iterations of reprise::while_loop differ on the host: " + without_remedy(change),
          "a graph would repeat one of them, so make whatever changes a tensor of the state"};
}

/// `change` is one of the `differences` between runs that take other paths.
[[gnu::cold]] inline Obstacle clause_changes_host(const Error& change) {
  return {Errc::host_value_changes,
          "a branch of reprise::cond, or the step of a while_loop, changes a variable that later "
          "work depends on: " +
              without_remedy(change),
          "a graph would freeze that, so return it as a tensor"};
}

[[gnu::cold]] inline Obstacle clause_keeps_changing(std::string_view construct) {
  return {Errc::host_value_changes,
          c10::str("a function that is given to ", construct,
                   " does something else each time, so it changes a variable on the host"),
          "only the device knows how often it runs, so return whatever changes as a tensor"};
}

[[gnu::cold]] inline Obstacle clause_makes_state(std::string_view construct) {
  return {Errc::invalid_state,
          c10::str("a function that is given to ", construct,
                   " makes a tensor in its first run and updates it in later ones"),
          "that run cannot be undone, so make the tensor beforehand"};
}

[[gnu::cold]] inline Obstacle step_drops_tensor() {
  return {Errc::host_value_changes,
          "the step of reprise::while_loop drops a tensor from before the loop",
          "the next iteration would need it, so make it a part of the state"};
}

/// `user` is the operator that gets such a tensor, or whatever else has it.
[[gnu::cold]] inline Obstacle escapes_from(std::string_view construct, std::string_view user) {
  return {Errc::invalid_argument,
          c10::str("a tensor that was made inside ", construct, " gets out of it, to ", user),
          "only the device knows whether and how often that ran, so return the tensor, or copy_ it "
          "into one that was there before"};
}

[[gnu::cold]] inline Obstacle exception_leaves(std::string_view construct) {
  return {Errc::invalid_state, c10::str("the body catches an exception from inside ", construct),
          "a graph would hold only the operators up to the exception, so catch it inside that "
          "function, or not at all"};
}

[[gnu::cold]] inline Obstacle nested_too_deep(std::string_view construct, std::size_t most) {
  return {Errc::limit_exceeded, c10::str(construct, " is nested in ", most, " others"),
          "nest fewer of them, by running some one after another"};
}

[[gnu::cold]] inline Obstacle backward_through_flow() {
  return {Errc::invalid_state, "a graph cannot run backward through reprise::while_loop or cond",
          "detach() the results, or call it in both halves of a torch::autograd::Function"};
}

}  // namespace reprise::detail
