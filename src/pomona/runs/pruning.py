"""Removes the definitions that a run cannot use from its modules' syntax trees, so that they do not count.

The analysis is conservative. A definition is unused only if defining it has no side effect, and if its name
occurs nowhere in the code that remains: as a variable, an attribute, an import or a word in a string.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

# With any of these, code can reach a definition without naming it, and nothing is removed.
REFLECTIVE_NAMES = {
    *("globals", "locals", "vars", "eval", "exec", "dir", "inspect", "attrgetter", "sys", "importlib"),
    *("__dict__", "__globals__", "__import__", "__subclasses__", "__init_subclass__", "__set_name__"),
    *("__getattribute__", "metaclass"),
}
SAFE_GETATTR_OBJECTS = {"self", "nn", "torch", "F"}
PURE_DECORATORS = {"staticmethod", "classmethod", "property", "dataclass"}


def remove_unused_definitions(
    trees: Mapping[str, ast.Module], roots: Iterable[str], pure_packages: Collection[str]
) -> dict[str, ast.Module]:
    """Return `trees`, by module name, without the top-level statements that nothing refers to.

    Args:
        roots: The strings of the config, whose words may name a definition.
        pure_packages: The packages whose import changes no result, so that an unused import is removed too.
    """
    statements = [
        statement for tree in trees.values() for statement in tree.body if not _is_main_guard(statement)
    ]
    unused = {
        statement: names for statement in statements if (names := _list_bindings(statement, pure_packages))
    }
    used_names = {word for text in roots for word in re.findall(r"\w+", text)}
    pending = [statement for statement in statements if statement not in unused]
    while True:
        used_names.update(name for statement in pending for name in _list_references(statement))
        if not (pending := [statement for statement, names in unused.items() if names & used_names]):
            break
        unused = {statement: names for statement, names in unused.items() if not names & used_names}
    if used_names & REFLECTIVE_NAMES:
        return dict(trees)
    kept = set(statements) - unused.keys()
    return {
        name: ast.Module([node for node in tree.body if node in kept], []) for name, tree in trees.items()
    }


def _is_main_guard(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _list_bindings(statement: ast.stmt, pure_packages: Collection[str]) -> set[str]:
    """The names that `statement` binds, if that is all that it does; else none."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        is_removable = _is_pure(statement) and not statement.name.startswith("__")
        return {statement.name} if is_removable else set()
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return set()
    is_from = isinstance(statement, ast.ImportFrom)
    modules = [ast.unparse(statement).split()[1]] if is_from else [alias.name for alias in statement.names]
    names = {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    is_pure = all(module.partition(".")[0] in pure_packages and module != "__future__" for module in modules)
    return names if is_pure and "*" not in names else set()


def _is_pure(node: ast.AST) -> bool:
    """Whether executing the definition `node` calls nothing. Function bodies do not run then."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        if any(ast.unparse(decorator) not in PURE_DECORATORS for decorator in node.decorator_list):
            return False
        if isinstance(node, ast.FunctionDef):
            return _is_pure(node.args)
        return not node.keywords and all(map(_is_pure, [*node.bases, *node.body]))
    mutates = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    has_effect = mutates or isinstance(
        node, ast.Call | ast.Global | ast.AugAssign | ast.Import | ast.ImportFrom
    )
    return not has_effect and all(map(_is_pure, ast.iter_child_nodes(node)))


def _list_references(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Name("getattr"), [owner, name, *_]) if not isinstance(name, ast.Constant):
                if ast.unparse(owner) not in SAFE_GETATTR_OBJECTS:
                    yield "__getattribute__"
            case ast.Attribute(attr="eval"):  # `Module.eval`, not the built-in
                pass
            case ast.Name(name) | ast.Attribute(attr=name) | ast.FunctionDef(name) | ast.keyword(str(name)):
                yield name
            case ast.Constant(str(text)) | ast.alias(text) | ast.ImportFrom(str(text)):
                yield from re.findall(r"\w+", text)
