#pragma once

// Work that other threads put on the stream of a recording looks like a raw launch of the body. So
// the calls that share a stream keep out of a recording's way.

#include <c10/core/Stream.h>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <unordered_map>

namespace reprise::detail {

/// The calls that are under way on one stream. Nothing goes wrong if they do disturb each other, so
/// none of them waits for long.
class StreamCompany {
 public:
  /// Counts this thread among the company while it lives. An inner call counts with its outer one.
  class Member {
   public:
    explicit Member(c10::Stream stream) {
      if (joined() != nullptr) return;
      company_ = joined() = &of(stream);
      std::unique_lock lock{company_->mutex_};
      company_->changed_.wait_for(lock, patience, [&] { return company_->recordings_ == 0; });
      ++company_->members_;
    }
    Member(Member&&) = delete;

    ~Member() {
      if (company_ == nullptr) return;
      joined() = nullptr;
      const std::scoped_lock lock{company_->mutex_};
      --company_->members_;
      if (company_->recordings_ > 0) company_->changed_.notify_all();
    }

   private:
    StreamCompany* company_ = nullptr;
  };

  /// Has the stream to itself while it lives. The thread that destroys it may be another one.
  class Privacy {
   public:
    explicit Privacy(c10::Stream stream) : company_(&of(stream)), is_member_(joined() == company_) {
      std::unique_lock lock{company_->mutex_};
      company_->members_ -= is_member_ ? 1 : 0;
      ++company_->recordings_;
      company_->changed_.notify_all();
      company_->changed_.wait_for(
          lock, patience, [&] { return company_->members_ == 0 && company_->private_ == 0; });
      ++company_->private_;
    }
    Privacy(Privacy&&) = delete;

    ~Privacy() {
      const std::scoped_lock lock{company_->mutex_};
      company_->members_ += is_member_ ? 1 : 0;
      --company_->recordings_;
      --company_->private_;
      company_->changed_.notify_all();
    }

   private:
    StreamCompany* company_;
    bool is_member_;
  };

 private:
  static constexpr std::chrono::milliseconds patience{250};

  static StreamCompany& of(c10::Stream stream) {
    static auto* const mutex = new std::mutex;
    static auto* const all = new std::unordered_map<c10::Stream, StreamCompany>;
    const std::scoped_lock lock{*mutex};
    return (*all)[stream];
  }

  static StreamCompany*& joined() {
    static thread_local StreamCompany* company = nullptr;
    return company;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t members_ = 0;
  /// The recordings that are under way or wait to begin, and those of them that are under way.
  std::size_t recordings_ = 0;
  std::size_t private_ = 0;
};

}  // namespace reprise::detail
