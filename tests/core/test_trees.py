from collections import UserDict

from refflow.core.trees import tree_leaves, walk_leaves


class Row(list):
    pass


def test_walk_leaves_gives_paths_and_enters_subclasses():
    tree = UserDict(a=Row([1, (2, "text")]), b=None)
    assert tree_leaves(tree) == [tree]
    assert list(walk_leaves(tree)) == [
        (("a", 0), 1),
        (("a", 1, 0), 2),
        (("a", 1, 1), "text"),
        (("b",), None),
    ]


def test_walk_leaves_stops_at_what_is_declared_a_leaf():
    found = walk_leaves([(1, 2), [3]], lambda each: isinstance(each, tuple))
    assert list(found) == [((0,), (1, 2)), ((1, 0), 3)]
