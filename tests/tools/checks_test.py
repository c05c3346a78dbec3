import tempfile
import unittest
from pathlib import Path

import check_docs
from check_source import objection
from workflow.headers import choose_bases


class CompileFail(unittest.TestCase):
    SOURCE = "// expect: wrap it in Value\n"
    ERROR = "a.hpp:1:2: error: static assertion failed: wrap it in Value\n"

    def test_one_error_with_the_sentence_passes(self):
        self.assertIsNone(objection([self.SOURCE], self.ERROR + '  1 | f("x: error: y");\n'))

    def test_success_and_a_cascade_are_both_refused(self):
        self.assertIn("there were 0", objection([self.SOURCE], ""))
        self.assertIn("there were 2", objection([self.SOURCE], self.ERROR * 2))

    def test_the_sentence_must_be_in_the_error_and_not_merely_in_quoted_source(self):
        typo = 'a.hpp:1:2: error: expected ;\n  1 | "wrap it in Value"\n'
        self.assertIn("no error says", objection([self.SOURCE], typo))

    def test_each_file_needs_an_error_of_its_own(self):
        sources = [self.SOURCE, "// expect: move it\n"]
        other = "b.hpp:1:2: error: static assertion failed: move it\n"
        self.assertIsNone(objection(sources, other + self.ERROR))
        self.assertIn("no error says `move it`", objection(sources, self.ERROR * 2))
        self.assertIn("no error says", objection([self.SOURCE] * 2, self.ERROR + other))

    def test_a_file_must_say_what_it_expects(self):
        self.assertIn("first line", objection(["int x;"], self.ERROR))


class InFolder(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.root = Path(scratch.name)


class Docs(InFolder):
    def problems(self, origin, code):
        (self.root / "examples").mkdir(exist_ok=True)
        (self.root / "examples/a.cpp").write_text("void f() {\n  one();\n  two();\n  three();\n}\n")
        marker = f"<!-- from: {origin} -->\n" if origin else ""
        (self.root / "README.md").write_text(f"# Title\n\n{marker}```cpp\n{code}```\n")
        return " ".join(check_docs.problems(self.root))

    def test_an_excerpt_passes_whatever_its_indentation(self):
        self.assertEqual(self.problems("examples/a.cpp", "one();\ntwo();\n"), "")

    def test_gaps_and_parts_of_lines_are_refused(self):
        for code in ("one();\nthree();\n", "ne();\n"):
            self.assertIn("no longer an excerpt", self.problems("examples/a.cpp", code))

    def test_a_block_needs_an_origin_that_exists(self):
        self.assertIn("README.md:3: put", self.problems("", "one();\n"))
        self.assertIn("is not a file", self.problems("examples/b.cpp", "one();\n"))

    def test_a_link_needs_its_file_and_its_heading(self):
        (self.root / "other.md").write_text("## Using `a::b`, or not?\n\n```sh\n# Comment\n```\n")

        def problems(target):
            (self.root / "README.md").write_text(f"# Top\n\n[text]({target})\n")
            return " ".join(check_docs.problems(self.root))

        for target in ("other.md", "other.md#using-ab-or-not", "#top", "https://example.org/#a"):
            self.assertEqual(problems(target), "")
        self.assertIn("no file gone.md", problems("gone.md"))
        self.assertIn("no heading #comment", problems("other.md#comment"))


class HeadersAlone(InFolder):
    def test_a_header_only_starts_from_one_that_it_includes(self):
        users = ["a", "b", "c"]
        for name in ["base", "other", *users]:
            (self.root / name).write_text("x" * (1 if name in users else 1000))
        closures = {name: {self.root / name} for name in ("base", "other")}
        closures |= {name: {self.root / name, self.root / "base"} for name in users}
        self.assertEqual(choose_bases([*users, "other"], closures), dict.fromkeys(users, "base"))


if __name__ == "__main__":
    unittest.main()
