#pragma once

// The part of `std::expected` that reprise's users need, for compilers that lack it.

#include <concepts>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>
#include <variant>

namespace reprise::detail {

template <class E>
class unexpected {
 public:
  explicit unexpected(E error) : error_(std::move(error)) {}
  [[nodiscard]] const E& error() const& noexcept { return error_; }
  [[nodiscard]] E&& error() && noexcept { return std::move(error_); }

 private:
  E error_;
};

struct bad_expected_access : std::exception {
  [[nodiscard]] const char* what() const noexcept override {
    return "value() was called on a reprise::Result that holds an error; test the result first, or "
           "use reprise::or_throw, which throws that error";
  }
};

/// What `expected<T, E>` and `expected<void, E>` have in common.
template <class T, class E>
class expected_base {
 public:
  using error_type = E;
  using unexpected_type = unexpected<E>;

  [[nodiscard]] bool has_value() const noexcept { return state_.index() == 0; }
  explicit operator bool() const noexcept { return has_value(); }
  [[nodiscard]] E& error() & { return std::get<1>(state_); }
  [[nodiscard]] const E& error() const& { return std::get<1>(state_); }
  [[nodiscard]] E&& error() && { return std::move(error()); }

 protected:
  template <std::size_t Index, class... Args>
  explicit expected_base(std::in_place_index_t<Index> index, Args&&... args)
      : state_(index, std::forward<Args>(args)...) {}
  void require_value() const {
    if (!has_value()) throw bad_expected_access{};
  }
  T& stored() { return std::get<0>(state_); }
  [[nodiscard]] const T& stored() const { return std::get<0>(state_); }

 private:
  std::variant<T, E> state_;
};

/// The tag is part of the symbol of every function that returns or takes one, so a C++20 file and a
/// C++23 file never call each other's copy of an inline function.
template <class T, class E>
class [[gnu::abi_tag("reprise_expected")]] expected : public expected_base<T, E> {
  using Base = expected_base<T, E>;

 public:
  using value_type = T;

  expected()
    requires std::default_initializable<T>
      : Base(std::in_place_index<0>) {}
  template <class U = T>
    requires(!std::same_as<std::remove_cvref_t<U>, expected> &&
             !std::same_as<std::remove_cvref_t<U>, unexpected<E>> && std::is_convertible_v<U, T>)
  expected(U&& value) : Base(std::in_place_index<0>, std::forward<U>(value)) {}
  expected(unexpected<E> failure) : Base(std::in_place_index<1>, std::move(failure).error()) {}

  T& operator*() & { return this->stored(); }
  const T& operator*() const& { return this->stored(); }
  T&& operator*() && { return std::move(this->stored()); }
  T* operator->() { return std::addressof(this->stored()); }
  const T* operator->() const { return std::addressof(this->stored()); }

  T& value() & { return this->require_value(), **this; }
  [[nodiscard]] const T& value() const& { return this->require_value(), **this; }
  T&& value() && { return std::move(value()); }

  template <class U>
  [[nodiscard]] T value_or(U&& other) const& {
    return this->has_value() ? **this : static_cast<T>(std::forward<U>(other));
  }
  template <class U>
  [[nodiscard]] T value_or(U&& other) && {
    return this->has_value() ? std::move(**this) : static_cast<T>(std::forward<U>(other));
  }
};

template <class E>
class expected<void, E> : public expected_base<std::monostate, E> {
  using Base = expected_base<std::monostate, E>;

 public:
  using value_type = void;

  expected() : Base(std::in_place_index<0>) {}
  expected(unexpected<E> failure) : Base(std::in_place_index<1>, std::move(failure).error()) {}

  void operator*() const noexcept {}
  void value() const { this->require_value(); }
};

}  // namespace reprise::detail
