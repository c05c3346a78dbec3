#include "reprise/trace/dependencies.hpp"

#include <algorithm>
#include <bitset>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "reprise/cuda/dot.hpp"
#include "support/test.hpp"

namespace dependencies_test {

using namespace reprise::detail;
using Edges = std::vector<Edge>;

Topology chain(NodeId nodes) {
  Topology topology{nodes};
  for (NodeId node = 1; node < nodes; ++node) topology.edges.push_back({node - 1, node});
  return topology;
}

struct Program {
  Topology topology;
  std::vector<Task> tasks;
  /// One stream, and no task that is a barrier or interleaved with anything.
  bool plain = false;
};

/// Imitates stream capture: operators on up to three streams that wait for each other, over a few
/// blocks of memory that are viewed, written in place and reused.
class ProgramMaker {
 public:
  explicit ProgramMaker(unsigned seed) : random_(seed) {}

  Program make() {
    program_.plain = below(3) == 0;
    const std::size_t streams = program_.plain ? 1 : 1 + below(3);
    frontiers_.resize(streams);
    blocks_ = 2 + below(14);
    std::size_t stream = 0;
    for (std::size_t steps = 1 + below(28); steps > 0; --steps) {
      if (below(5) == 0) stream = below(streams);
      if (below(5) == 0) wait(frontiers_[stream], frontiers_[below(streams)]);
      if (!program_.plain && below(12) == 0) {
        launch(frontiers_[stream]);
      } else {
        run_operator(frontiers_[stream]);
      }
    }
    renumber();
    return program_;
  }

 private:
  using Frontier = std::vector<NodeId>;

  std::size_t below(std::size_t limit) { return random_() % limit; }

  static void wait(Frontier& waiting, const Frontier& other) {
    if (&waiting != &other) waiting.insert(waiting.end(), other.begin(), other.end());
  }

  NodeId launch(Frontier& frontier) {
    const auto node = static_cast<NodeId>(program_.topology.nodes++);
    for (const NodeId parent : frontier) program_.topology.edges.push_back({parent, node});
    frontier = {node};
    return node;
  }

  std::vector<Range> views(std::size_t count) {
    std::vector<Range> ranges(count);
    for (Range& range : ranges) {
      const std::size_t block = 16 * below(blocks_);
      const std::size_t begin = block + below(16);
      // A view may be empty, or reach into the next block as a larger reuse of both would.
      range = below(2) == 0 ? Range{block, block + 16} : Range{begin, begin + below(12)};
    }
    return ranges;
  }

  void run_operator(Frontier& frontier) {
    Task task{{}, views(below(4)), views(below(3)), !program_.plain && below(15) == 0};
    const auto add = [&](Frontier& to, std::size_t count) {
      for (; count > 0; --count) task.nodes.push_back(launch(to));
    };
    add(frontier, below(8) == 0 ? 0 : 1);
    if (below(6) == 0) {
      Frontier side = frontier;
      add(side, below(3));
      add(frontier, below(2));
      if (!program_.plain && below(4) == 0) launch(side);
      if (!program_.plain && below(4) == 0) add(frontiers_[below(frontiers_.size())], 1);
      wait(frontier, side);
      add(frontier, below(2));
    }
    program_.tasks.push_back(task);
  }

  void renumber() {
    std::vector<NodeId> id(program_.topology.nodes);
    std::iota(id.begin(), id.end(), 0);
    std::shuffle(id.begin(), id.end(), random_);
    Edges& edges = program_.topology.edges;
    for (Edge& edge : edges) edge = {id[edge.from], id[edge.to]};
    sort_unique(edges);
    std::shuffle(edges.begin(), edges.end(), random_);
    for (Task& task : program_.tasks) {
      for (NodeId& node : task.nodes) node = id[node];
    }
  }

  std::mt19937 random_;
  Program program_;
  std::vector<Frontier> frontiers_;
  std::size_t blocks_ = 0;
};

/// Each node's descendants, by Warshall's algorithm, which shares nothing with the code under test.
using Closure = std::vector<std::bitset<256>>;
Closure closure(std::size_t nodes, const Edges& edges) {
  Closure reach(nodes);
  for (const auto [from, to] : edges) reach[from].set(to);
  for (std::size_t via = 0; via < nodes; ++via) {
    for (auto& row : reach) {
      if (row[via]) row |= reach[via];
    }
  }
  return reach;
}

bool overlap(const std::vector<Range>& some, const std::vector<Range>& others) {
  return std::any_of(some.begin(), some.end(), [&](Range one) {
    return std::any_of(others.begin(), others.end(), [&](Range b) { return one.overlaps(b); });
  });
}

/// Whether two nodes of these tasks must keep their order. Null stands for no task.
bool bound(const Task* a, const Task* b) {
  if (a == nullptr || b == nullptr || a == b || a->barrier || b->barrier) return true;
  return overlap(a->writes, b->reads) || overlap(a->reads, b->writes) ||
         overlap(a->writes, b->writes);
}

/// The first promise that `relax` breaks for this program, or nothing.
std::string broken_promise(const Program& program, Hazards hazards = {}) {
  const std::size_t nodes = program.topology.nodes;
  const Topology relaxed = relax(program.topology, program.tasks, hazards);
  std::vector<const Task*> owner(nodes);
  for (const Task& task : program.tasks) {
    for (const NodeId node : task.nodes) owner[node] = &task;
  }
  const auto inside_a_task = [&](Edge edge) {
    return owner[edge.from] != nullptr && owner[edge.from] == owner[edge.to];
  };

  const Closure was = closure(nodes, program.topology.edges);
  const Closure is = closure(nodes, relaxed.edges);
  Edges needed;
  for (NodeId a = 0; a < nodes; ++a) {
    if ((is[a] & ~was[a]).any()) return "it added order";
    for (NodeId b = 0; b < nodes; ++b) {
      if (!was[a][b] || !bound(owner[a], owner[b])) continue;
      if (!is[a][b]) return "it lost order";
      needed.push_back({a, b});
    }
  }
  for (const Edge edge : program.topology.edges) {
    if (inside_a_task(edge) &&
        !std::binary_search(relaxed.edges.begin(), relaxed.edges.end(), edge)) {
      return "it dropped an edge inside a task";
    }
  }
  for (const Edge edge : relaxed.edges) {
    for (NodeId via = 0; via < nodes && !inside_a_task(edge); ++via) {
      if (is[edge.from][via] && is[via][edge.to]) return "it kept an implied edge";
    }
  }
  const bool single_nodes = std::all_of(program.tasks.begin(), program.tasks.end(),
                                        [](const Task& task) { return task.nodes.size() <= 1; });
  if (program.plain && single_nodes && is != closure(nodes, needed))
    return "it kept needless order";
  return {};
}

TEST_CASE("relax keeps every conflict in order and adds none over thousands of programs") {
  for (unsigned seed = 0; seed < 4000; ++seed) {
    INFO("seed ", seed);
    REQUIRE_EQ(broken_promise(ProgramMaker{seed}.make()), "");
  }
}

TEST_CASE("the random programs notice each kind of conflict being ignored") {
  for (const Hazards hazards :
       {Hazards{.read_after_write = false}, Hazards{.write_after_read = false},
        Hazards{.write_after_write = false}}) {
    int caught = 0;
    for (unsigned seed = 0; seed < 200; ++seed) {
      if (broken_promise(ProgramMaker{seed}.make(), hazards) == "it lost order") ++caught;
    }
    CHECK_GT(caught, 20);
  }
}

TEST_CASE("readers of one tensor run side by side between its writers") {
  const Range x{0, 8};
  const std::vector<Task> tasks{
      {{0}, {}, {x}}, {{1}, {x}, {{8, 16}}}, {{2}, {x}, {{16, 24}}}, {{3}, {}, {{4, 5}}}};
  CHECK((relax(chain(4), tasks).edges == Edges{{0, 1}, {0, 2}, {1, 3}, {2, 3}}));
}

TEST_CASE("a barrier and a node of no task stay between all the others") {
  const Edges expected{{0, 2}, {1, 2}, {2, 3}, {2, 4}};
  std::vector<Task> tasks{{{0}}, {{1}}, {{3}}, {{4}}};
  CHECK((relax(chain(5), tasks).edges == expected));
  tasks.push_back({.nodes = {2}, .barrier = true});
  CHECK((relax(chain(5), tasks).edges == expected));
  tasks.back().barrier = false;
  CHECK(relax(chain(5), tasks).edges.empty());
  tasks.push_back({{2}});  // Two tasks claim it.
  CHECK((relax(chain(5), tasks).edges == expected));
}

TEST_CASE("a task that forks and joins inside moves as one") {
  const Topology captured{5, {{0, 1}, {0, 2}, {1, 3}, {2, 3}, {0, 3}, {3, 4}}};
  const Range x{0, 8};
  const std::vector<Task> tasks{{{0}}, {{1, 2}, {}, {x}}, {{3}}, {{4}, {x}}};
  CHECK((relax(captured, tasks).edges == Edges{{1, 4}, {2, 4}}));
}

TEST_CASE("a graph of 16000 nodes is reduced to exactly its interleaved chains") {
  constexpr NodeId nodes = 16000;
  for (const NodeId chains : {1U, 8U, 3000U}) {
    const Range weights{0, 64};
    std::vector<Task> tasks;
    Edges expected;
    for (NodeId node = 0; node < nodes; ++node) {
      const auto output = [](NodeId of) { return Range{64 + (of * 8), 64 + (of * 8) + 8}; };
      Task& task = tasks.emplace_back(Task{{node}, {weights}, {output(node)}});
      if (node >= chains) task.reads.push_back(output(node - chains));
      if (node >= 2 * chains) task.reads.push_back(output(node % chains));
      if (node + chains < nodes) expected.push_back({node, node + chains});
    }
    const Topology relaxed = relax(chain(nodes), tasks);
    CHECK((relaxed.edges == expected));
    CHECK_EQ(longest_path(relaxed).size(), (nodes + chains - 1) / chains);
  }
}

TEST_CASE("the longest path is one of those that the critical nodes make up") {
  const Topology topology{6, {{5, 3}, {5, 1}, {3, 0}, {1, 0}, {5, 0}, {2, 0}}};
  const std::vector<NodeId> path = longest_path(topology);
  CHECK((path == std::vector<NodeId>{5, 3, 0} || path == std::vector<NodeId>{5, 1, 0}));
  CHECK(critical_nodes(topology) == std::vector<bool>{true, true, false, true, false, true});
  CHECK(longest_path({}).empty());
  CHECK(critical_nodes({}).empty());
  CHECK_EQ(relax({}, {}).nodes, 0);
}

TEST_CASE("DOT text has quoted labels and marks the critical path alone") {
  const std::string dot = to_dot({4, {{0, 1}, {1, 2}, {0, 2}, {0, 3}}}, {"aten::mm", "a\"b\\\n"});
  CHECK_EQ(dot, R"(digraph reprise {
  node [shape=box, style=rounded, fontname=Helvetica];
  n0 [label="aten::mm", color=red, penwidth=2];
  n1 [label="a\"b\\\n", color=red, penwidth=2];
  n2 [label="2", color=red, penwidth=2];
  n3 [label="3"];
  n0 -> n1 [color=red, penwidth=2];
  n1 -> n2 [color=red, penwidth=2];
  n0 -> n2;
  n0 -> n3;
}
)");
}

TEST_CASE("ranges that only touch or are empty do not overlap") {
  static_assert(Range{0, 8}.overlaps({7, 9}) && Range{0, 8}.contains({2, 8}));
  CHECK_FALSE(Range{0, 8}.overlaps({8, 9}));
  CHECK_FALSE(Range{0, 8}.overlaps({4, 4}));
  CHECK_FALSE(Range{0, 8}.contains({4, 9}));
}

TEST_CASE("each node goes to the first segment that comes after the cuts before it") {
  // 0 -> cut 1 -> 2 -> cut 3 -> 4, and a branch 0 -> 5 -> 4.
  const Topology graph{6, {{0, 1}, {1, 2}, {2, 3}, {3, 4}, {0, 5}, {5, 4}}};
  CHECK(segments_between(graph, {1, 3}) == std::vector<std::size_t>{0, 0, 1, 1, 2, 0});
  // Cuts on two streams keep the host's order.
  CHECK(segments_between({4, {{0, 1}, {2, 3}}}, {2, 0}) == std::vector<std::size_t>{1, 2, 0, 1});
}

}  // namespace dependencies_test
