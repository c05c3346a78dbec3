// The kernel store. A second `KernelStore` on a folder knows no more than a second process would.

#include "reprise/store/store.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#if REPRISE_HAS_CUDA
#include "reprise/kernel/compiler.hpp"
#endif

#include "support/test.hpp"

namespace store_test {

using namespace reprise::detail;
namespace fs = std::filesystem;

struct Scratch {
  Scratch() {
    std::string name = fs::temp_directory_path() / "reprise-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    root = name;
    folder = root / "store";
  }
  Scratch(Scratch&&) = delete;
  ~Scratch() { (void)!std::system(c10::str("rm -r ", root).c_str()); }

  [[nodiscard]] KernelStore open(KernelStore::Limits limits = {}) const {
    return {{folder}, limits};
  }

  fs::path root;
  fs::path folder;
};

StoreKey<std::string> key(int number) { return StoreKey<std::string>{"test", number}; }

std::string contents(const fs::path& file) {
  std::ifstream in{file, std::ios::binary};
  return {std::istreambuf_iterator<char>{in}, {}};
}

/// Runs `work` in a child process, which exits with 0 if that gives true.
pid_t in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) _exit(work() ? 0 : 1);
  return child;
}

bool has_succeeded(pid_t child) {
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

struct Nested {
  std::optional<std::array<std::uint64_t, 2>> id;
  std::vector<std::string> names;
  bool flag = false;
  bool operator==(const Nested&) const = default;
};

TEST_CASE("a value is decoded as it was encoded, and no shorter or longer text passes for one") {
  const Nested value{{{1, UINT64_MAX}}, {"", std::string{"a\0b", 3}}, true};
  const std::string bytes = encoded(value);
  CHECK(decoded<Nested>(bytes) == value);
  for (std::size_t size = 0; size < bytes.size(); ++size)
    CHECK_FALSE(decoded<Nested>(bytes.substr(0, size)));
  CHECK_FALSE(decoded<Nested>(bytes + '\0'));
  CHECK_FALSE(decoded<std::vector<int>>(encoded(UINT64_MAX)));
  CHECK_NE(StoreKey<int>("test", "ab", "c").name, StoreKey<int>("test", "a", "bc").name);
}

TEST_CASE("the store is where REPRISE_CACHE says, or else among the user's caches") {
  CHECK_EQ(store_place("/a", "/b", "/c").folder, "/a");
  CHECK_EQ(store_place("", "/b", "/c").folder, "/b/reprise");
  CHECK_EQ(store_place("", "relative", "/c").folder, "/c/.cache/reprise");
  CHECK(store_place("a", "", "").folder.starts_with('/'));
  CHECK(store_place("off", "/b", "/c").folder.empty());
  CHECK(store_place("", "", "").folder.empty());
}

TEST_CASE("a second process reads what the first has made, which only its owner can reach") {
  const Scratch scratch;
  KernelStore first = scratch.open();
  CHECK_FALSE(first.find(key(1)));
  const Provenance made = first.keep(key(1), "one").provenance;
  CHECK_FALSE(made.is_read);
  CHECK(made.why_not.starts_with("no earlier process"));

  const auto found = scratch.open().find(key(1));
  REQUIRE(found);
  CHECK_EQ(found->value, "one");
  CHECK(found->provenance.is_read);
  CHECK_EQ(scratch.open().keep(key(1), "other").value, "one");
  CHECK(fs::status(scratch.folder).permissions() == fs::perms::owner_all);
  CHECK(fs::status(scratch.folder / key(1).name).permissions() ==
        (fs::perms::owner_read | fs::perms::owner_write));
}

TEST_CASE("a truncated, altered or misplaced entry is a miss, and is made anew") {
  const Scratch scratch;
  scratch.open().keep(key(1), "one");
  scratch.open().keep(key(2), "two");
  const fs::path file = scratch.folder / key(1).name;
  const std::string sound = contents(file);
  std::vector<std::string> damaged{sound + "x", contents(scratch.folder / key(2).name)};
  for (std::size_t i = 0; i < sound.size(); ++i) {
    damaged.push_back(sound.substr(0, i));
    damaged.emplace_back(sound)[i] ^= 1;
  }
  for (const std::string& bytes : damaged) {
    std::ofstream{file, std::ios::binary} << bytes;
    KernelStore store = scratch.open();
    CHECK_FALSE(store.find(key(1)));
    CHECK(store.keep(key(1), "one").provenance.why_not.ends_with("were damaged"));
    CHECK_EQ(contents(file), sound);
  }
}

TEST_CASE("something other than a file under the name of an entry is a miss") {
  const Scratch scratch;
  scratch.open().keep(key(0), "");
  fs::create_directory(scratch.folder / key(1).name);
  REQUIRE_EQ(mkfifo((scratch.folder / key(2).name).c_str(), S_IRWXU), 0);
  for (const int number : {1, 2}) {
    KernelStore store = scratch.open();
    CHECK_FALSE(store.find(key(number)));
    CHECK_EQ(store.keep(key(number), "value").value, "value");
  }
}

TEST_CASE("a folder or an entry that other users can write to is ignored") {
  const Scratch scratch;
  scratch.open().keep(key(1), "one");
  for (const fs::perms extra : {fs::perms::group_write, fs::perms::others_write}) {
    for (const fs::path& path : {scratch.folder, scratch.folder / key(1).name}) {
      REQUIRE(scratch.open().find(key(1)));
      fs::permissions(path, extra, fs::perm_options::add);
      KernelStore store = scratch.open();
      CHECK_FALSE(store.find(key(1)));
      CHECK_NE(store.keep(key(1), "one").provenance.why_not.find("other users"), std::string::npos);
      fs::permissions(path, extra, fs::perm_options::remove);
    }
  }
  struct stat foreign{};
  foreign.st_uid = 1234;
  CHECK_FALSE(is_private(foreign, 1000));
  CHECK(is_private(foreign, 1234));
}

TEST_CASE("a folder that is read-only serves, and takes nothing new") {
  const Scratch scratch;
  scratch.open().keep(key(1), "one");
  using enum fs::perms;
  const fs::perms readable = all & ~(owner_write | group_write | others_write);
  for (const fs::path& path : {scratch.root, scratch.folder, scratch.folder / key(1).name})
    fs::permissions(path, readable);
  CHECK(has_succeeded(in_child([&] {
    constexpr uid_t nobody = 65534;  // Root could write all the same.
    if (geteuid() == 0 && seteuid(nobody) != 0) return false;
    KernelStore store = scratch.open();
    return store.find(key(1)) && store.keep(key(2), "two").value == "two" && store.find(key(2));
  })));
  CHECK_FALSE(fs::exists(scratch.folder / key(2).name));
  for (const fs::path& path : {scratch.root, scratch.folder}) fs::permissions(path, owner_all);
}

TEST_CASE("without a home folder, or room to write, entries are kept in memory alone") {
  const Scratch scratch;
  KernelStore homeless{store_place("", "", (scratch.root / "missing").string()), {}};
  CHECK(homeless.keep(key(1), "one").provenance.why_not.ends_with("does not exist"));
  CHECK(homeless.find(key(1)));
  CHECK(fs::is_empty(scratch.root));

  CHECK(has_succeeded(in_child([&] {
    const rlimit tiny{16, 16};
    KernelStore store = scratch.open();
    return setrlimit(RLIMIT_FSIZE, &tiny) == 0 &&
           store.keep(key(1), "one").provenance.why_not.find("could not write") !=
               std::string::npos &&
           store.find(key(1));
  })));
  CHECK(fs::is_empty(scratch.folder));
}

TEST_CASE(
    "the folder keeps to its limit, and drops only its own files that were used longest ago") {
  const Scratch scratch;
  constexpr std::size_t size = 16000;
  const KernelStore::Limits limits{.on_disk = 20 * size};
  scratch.open().keep(key(0), std::string(size, 'x'));
  std::ofstream{scratch.folder / "notes.txt"} << "the user's own";
  for (int i = 1; i < 60; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds{2});  // File times are coarse.
    REQUIRE(scratch.open(limits).find(key(0)));
    scratch.open(limits).keep(key(i), std::string(size, 'x'));
    std::uint64_t total = 0;
    for (const auto& file : fs::directory_iterator{scratch.folder}) total += file.file_size();
    CHECK_LE(total, limits.on_disk);
  }
  CHECK_FALSE(scratch.open().find(key(1)));
  CHECK(scratch.open().find(key(59)));
  CHECK(fs::exists(scratch.folder / "notes.txt"));
}

TEST_CASE("the entries in memory keep to their limit") {
  KernelStore store{store_place("off", "", ""), {.in_memory = 10000}};
  for (int i = 0; i < 100; ++i) {
    store.keep(key(i), std::string(1000, 'x'));
    CHECK(store.find(key(0)));
  }
  CHECK_FALSE(store.find(key(80)));
  CHECK(store.find(key(99)));
  CHECK_EQ(store.keep(key(100), std::string(20000, 'x')).value.size(), 20000);
}

TEST_CASE("processes that make the same entries at once agree on one value for each") {
  const Scratch scratch;
  constexpr int entries = 200;
  std::vector<pid_t> children;
  for (const char own : {'a', 'b', 'c'}) {
    children.push_back(in_child([&] {
      KernelStore store = scratch.open();
      std::ofstream seen{scratch.root / std::string(1, own)};
      for (int i = 0; i < entries; ++i) seen << store.keep(key(i), std::string(5000, own)).value[0];
      return seen.flush().good();
    }));
  }
  for (const pid_t child : children) CHECK(has_succeeded(child));
  std::string stored;
  for (int i = 0; i < entries; ++i) stored += scratch.open().find(key(i)).value().value[0];
  for (const char* own : {"a", "b", "c"}) CHECK_EQ(contents(scratch.root / own), stored);
}

TEST_CASE("a process that is killed while it writes leaves each entry whole or missing") {
  const Scratch scratch;
  const std::string value(100000, 'x');
  std::mt19937 random{1};
  int whole = 0;
  for (int round = 0; round < 8; ++round) {
    const pid_t child = in_child([&] {
      KernelStore store = scratch.open();
      for (int i = whole; i < whole + 1000; ++i) store.keep(key(i), value);
      return true;
    });
    while (!fs::exists(scratch.folder / key(whole).name)) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds{random() % 3000});
    kill(child, SIGKILL);
    CHECK_FALSE(has_succeeded(child));
    for (; fs::exists(scratch.folder / key(whole).name); ++whole)
      CHECK(scratch.open().find(key(whole)).value().value == value);
  }
  scratch.open().keep(key(whole), value);
  CHECK(scratch.open().find(key(whole)));
}

#if REPRISE_HAS_CUDA
TEST_CASE("a source that may include a file of the user's is told from one that cannot") {
  CHECK_FALSE(includes_other_files("#include <cuda_fp16.h>\nint included;"));
  for (const char* source :
       {"#include \"mine.h\"", "# include </tmp/mine.h>", "#include NAME", "#include <../mine.h>"})
    CHECK(includes_other_files(source));
}

TEST_CASE("a kernel that was compiled for one card is not found for another") {
  const std::string name = "kernel_of_two_cards";
  const std::string source = c10::str("__global__ void ", name, "() {}  // ", getpid());
  const CompiledSource older = find_or_compile(source, name, 80);
  CHECK(kernel_store().find(kernel_key(source, name, 80)));
  CHECK_FALSE(kernel_store().find(kernel_key(source, name, 90)));
  CHECK(find_or_compile(source, name, 90).image != older.image);
}
#endif

}  // namespace store_test
