#!/usr/bin/env python3
"""Turns rustdoc's JSON into facts, one a line, and checks that the released facts still hold.

A fact is something that a program may rely on, so a compatible change only adds lines. What must
not grow is a single fact: the variants of an exhaustive enum, the fields of a struct literal, and
the items that a trait requires. `.ci/api` makes the JSON and runs this.
"""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SNAPSHOT = Path(__file__).resolve().parent.parent / "tests/released/api"
SUCCESSORS = SNAPSHOT.with_name("successors.txt")

# No program relies on an impl of `Drop`, and no stable one can name the others.
IGNORED_TRAITS = {"Drop", "Freeze", "TrivialClone", "UnsafeUnpin"}


def enclosed(before: str, parts: Iterable[str], after: str, separator: str = ", ") -> str:
    text = separator.join(parts)
    return before + text + after if text else ""


def tagged(value: Json | str) -> tuple[str, Any]:
    """The name and contents of one of rustdoc's enums."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


class Syntax:
    """Writes types and signatures as Rust does, without what may change freely."""

    def __init__(self, paths: Json) -> None:
        self.paths = paths

    def name(self, identifier: int) -> str:
        """An item's crate and name. The modules between are often private."""
        crate, *rest = self.paths[str(identifier)]["path"]
        return rest[-1] if crate in ("core", "alloc", "std") else "::".join([crate, *rest[-1:]])

    def path(self, path: Json) -> str:
        known = str(path["id"]) in self.paths
        name = self.name(path["id"]) if known else path["path"].split("::")[-1]
        return name + self.arguments(path["args"])

    def arguments(self, arguments: Json | None) -> str:
        if not arguments:
            return ""
        kind, inner = tagged(arguments)
        if kind == "parenthesized":
            return self.call(map(self.type, inner["inputs"]), inner["output"])
        constraints = map(self.constraint, inner["constraints"])
        return enclosed("<", [*map(self.term, inner["args"]), *constraints], ">")

    def constraint(self, constraint: Json) -> str:
        kind, inner = tagged(constraint["binding"])
        bound = f" = {self.term(inner)}" if kind == "equality" else f": {self.bounds(inner)}"
        return f"{constraint['name']}{bound}"

    def term(self, term: Json) -> str:
        kind, inner = tagged(term)
        if kind == "type":
            return self.type(inner)
        return str(inner if kind == "lifetime" else inner["expr"])

    def call(self, inputs: Iterable[str], output: Json | None) -> str:
        return f"({', '.join(inputs)})" + (f" -> {self.type(output)}" if output else "")

    def trait(self, bound: Json) -> str:
        binder = enclosed("for<", (each["name"] for each in bound["generic_params"]), "> ")
        return binder + "?" * (bound.get("modifier") == "maybe") + self.path(bound["trait"])

    def bound(self, bound: Json) -> str:
        kind, inner = tagged(bound)
        if kind == "use":
            return f"use<{', '.join(tagged(each)[1] for each in inner)}>"
        return self.trait(inner) if kind == "trait_bound" else str(inner)

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(sorted(map(self.bound, bounds)))

    def type(self, node: Json) -> str:
        kind, inner = tagged(node)
        match kind:
            case "generic" | "primitive":
                return str(inner)
            case "resolved_path":
                return self.path(inner)
            case "tuple":
                return f"({', '.join(map(self.type, inner))}{',' * (len(inner) == 1)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                bounds = [*map(self.trait, inner["traits"]), *filter(None, [inner["lifetime"]])]
                return f"dyn {' + '.join(sorted(bounds))}"
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}"
            case "function_pointer":
                return f"{'unsafe ' * inner['header']['is_unsafe']}fn{self.inputs(inner['sig'])}"
        raise ValueError(f"rustdoc wrote a kind of type that this script lacks: {node}")

    def inputs(self, signature: Json) -> str:
        """The parameters without their names, and the result."""
        inputs = signature["inputs"]
        parts = ("self: " * (name == "self") + self.type(node) for name, node in inputs)
        return self.call(parts, signature["output"])

    def generics(self, generics: Json) -> tuple[str, str]:
        """The parameters, and a `where` clause with every bound, wherever it was written."""
        parameters: list[str] = []
        bounds: set[str] = set()
        for parameter in generics["params"]:
            name, (kind, inner) = parameter["name"], tagged(parameter["kind"])
            if kind == "lifetime":
                parameters.append(name)
                bounds.update(f"{name}: {other}" for other in inner["outlives"])
            elif kind == "const":
                parameters.append(f"const {name}: {self.type(inner['type'])}")
            elif not inner["is_synthetic"]:
                default = f" = {self.type(inner['default'])}" if inner["default"] else ""
                parameters.append(name + default)
                bounds.update(f"{name}: {self.bound(bound)}" for bound in inner["bounds"])
        for kind, inner in map(tagged, generics["where_predicates"]):
            if kind == "lifetime_predicate":
                bounds.update(f"{inner['lifetime']}: {other}" for other in inner["outlives"])
            else:
                subject = self.type(inner["type"])
                bounds.update(f"{subject}: {self.bound(bound)}" for bound in inner["bounds"])
        return enclosed("<", parameters, ">"), enclosed(" where ", sorted(bounds), "")


class Crate:
    """The facts about one crate, under every path by which a program can reach them."""

    def __init__(self, file: Path) -> None:
        self.file = file
        document = json.loads(file.read_text())
        self.index: Json = document["index"]
        self.syntax = Syntax(document["paths"])
        self.root: Json = self.index[str(document["root"])]

    def items(self, identifiers: Iterable[int | None]) -> list[Json]:
        """Leaves out the private and hidden ones."""
        return [self.index[key] for key in map(str, identifiers) if key in self.index]

    def facts(self) -> set[str]:
        return set(self.item(self.root["name"], self.root))

    def names(self, module: Json) -> dict[str, list[Json | str]]:
        """What each name in a module is: an item of this crate, or the name of another's."""
        own: dict[str, list[Json | str]] = {}
        globbed: dict[str, list[Json | str]] = {}
        for item in self.items(module["items"]):
            use = item["inner"].get("use")
            if not use:
                own.setdefault(item["name"], []).append(item)
                continue
            target = self.index.get(str(use["id"]))
            if not use["is_glob"]:
                own.setdefault(use["name"], []).append(target or self.syntax.name(use["id"]))
            elif target:
                globbed |= self.names(target["inner"]["module"])
            else:
                other = Crate(self.file.with_stem(use["source"]))
                names = other.names(other.root["inner"]["module"])
                globbed |= {name: [f"{use['source']}::{name}"] for name in names}
        return globbed | own

    def item(self, path: str, item: Json) -> Iterator[str]:
        kind, inner = tagged(item["inner"])
        write = self.syntax
        parameters, where = write.generics(inner["generics"]) if "generics" in inner else ("", "")
        match kind:
            case "module":
                for name, meanings in self.names(inner).items():
                    for meaning in meanings:
                        if isinstance(meaning, str):
                            yield f"{path}::{name}: re-exports {meaning}"
                        else:
                            yield from self.item(f"{path}::{name}", meaning)
            case "function":
                unsafe = "unsafe " * inner["header"]["is_unsafe"]
                qualifiers = "async " * inner["header"]["is_async"] + unsafe
                yield f"{path}: {qualifiers}fn{parameters}{write.inputs(inner['sig'])}{where}"
                if inner["header"]["is_const"]:
                    yield f"{path}: is const"
            case "constant" | "assoc_const" | "static":
                yield f"{path}: {kind} {write.type(inner['type'])}"
            case "type_alias" | "assoc_type":
                bounds = enclosed(": ", [write.bounds(inner.get("bounds", []))], "")
                value = f" = {write.type(inner['type'])}" if inner["type"] else ""
                yield f"{path}: type{parameters}{bounds}{value}{where}"
            case "struct" | "enum":
                yield f"{path}: {kind}{parameters}{where}"
                yield from (self.fields if kind == "struct" else self.variants)(path, item)
                yield from self.impls(path, inner["impls"])
            case "trait":
                bounds = enclosed(": ", [write.bounds(inner["bounds"])], "")
                yield f"{path}: {'unsafe ' * inner['is_unsafe']}trait{parameters}{bounds}{where}"
                yield from self.trait(path, inner)
            case "macro":
                yield f"{path}: macro"
            case _:
                raise ValueError(f"{path} is a kind of item that this script lacks: {kind}")

    def fields(self, path: str, item: Json) -> Iterator[str]:
        """Of a struct or a variant."""
        form, inner = tagged(tagged(item["inner"])[1]["kind"])
        is_named = isinstance(inner, dict)
        fields = self.items(inner["fields"] if is_named else inner or [])
        for field in fields:
            yield f"{path}.{field['name']}: {self.syntax.type(field['inner']['struct_field'])}"
        is_partly_private = inner["has_stripped_fields"] if is_named else None in (inner or [])
        impls = self.items(tagged(item["inner"])[1].get("impls", []))
        traits = filter(None, (impl["inner"]["impl"]["trait"] for impl in impls))
        if impls and fields and "Drop" not in map(self.syntax.path, traits):
            yield f"{path}: has no destructor, so fields can be moved out"
        if not is_partly_private and "non_exhaustive" not in item["attrs"]:
            names = ", ".join(sorted(field["name"] for field in fields))
            literal = f"{{ {names} }}" if is_named else f"({names})" if form == "tuple" else "unit"
            yield f"{path}: literal {literal}"

    def variants(self, path: str, item: Json) -> Iterator[str]:
        enum = item["inner"]["enum"]
        variants = self.items(enum["variants"])
        can_be_cast = all(each["inner"]["variant"]["kind"] == "plain" for each in variants)
        value = -1
        for variant in variants:
            name = f"{path}::{variant['name']}"
            yield f"{name}: variant"
            yield from self.fields(name, variant)
            stated = variant["inner"]["variant"]["discriminant"]
            value = int(stated["value"]) if stated else value + 1
            if can_be_cast:
                yield f"{name}: casts to {value}"
        if not enum["has_stripped_variants"] and "non_exhaustive" not in item["attrs"]:
            yield f"{path}: has only {', '.join(sorted(each['name'] for each in variants))}"

    def trait(self, path: str, trait: Json) -> Iterator[str]:
        required = []
        for item in self.items(trait["items"]):
            yield from self.item(f"{path}::{item['name']}", item)
            kind, inner = tagged(item["inner"])
            if not inner[{"function": "has_body", "assoc_type": "type"}.get(kind, "value")]:
                required.append(item["name"])
        yield f"{path}: requires {', '.join(sorted(required)) or 'nothing'}"
        if trait["is_dyn_compatible"]:
            yield f"{path}: is dyn compatible"
        yield from self.impls(path, trait["implementations"])

    def impls(self, path: str, identifiers: list[int]) -> Iterator[str]:
        for impl in (item["inner"]["impl"] for item in self.items(identifiers)):
            trait = self.syntax.path(impl["trait"]) if impl["trait"] else None
            if impl["blanket_impl"] or impl["is_negative"] or trait in IGNORED_TRAITS:
                continue
            parameters, where = self.syntax.generics(impl["generics"])
            subject = f"{trait} for " * bool(trait) + self.syntax.type(impl["for"])
            header = f"impl{parameters} {subject}{where}"
            if trait:
                yield f"{path}: {header}"
            for item in self.items(impl["items"]):
                # A trait's own facts cover the signatures of its methods.
                if not trait or "assoc_type" in item["inner"]:
                    context = f", in {header}" if trait or "<" in header else ""
                    yield from (f + context for f in self.item(f"{path}::{item['name']}", item))


def current_facts(folder: Path) -> dict[str, set[str]]:
    """The facts of each crate, and apart from them those that its features add."""
    facts = {file.stem: Crate(file).facts() for file in folder.glob("default/*.json")}
    for file in folder.glob("features/*.json"):
        facts[f"{file.stem}+features"] = Crate(file).facts() - facts[file.stem]
    return facts


def successors() -> dict[str, str]:
    """For each released fact that was widened, the fact that stands for it."""
    lines = SUCCESSORS.read_text().splitlines()
    old, new = ([line[2:] for line in lines if line.startswith(sign)] for sign in "-+")
    return dict(zip(old, new, strict=True))


def with_moved_items(facts: set[str], released: str, everywhere: set[str]) -> set[str]:
    """Adds the facts as they read by the old paths of types that have moved to another crate."""
    for fact in facts:
        old, is_export, new = fact.partition(": re-exports ")
        if is_export and f"\n{old}: impl" in released:
            name = re.compile(rf"{re.escape(new)}\b")
            facts = facts | {name.sub(old, each) for each in everywhere if name.search(each)}
    return facts


def requires_less(fact: str, added: set[str]) -> bool:
    """Whether `fact` lists what a trait requires, and the trait now requires only some of that."""
    start, is_list, items = fact.partition(": requires ")
    prefix = start + is_list
    now = (each.removeprefix(prefix).split(", ") for each in added if each.startswith(prefix))
    return bool(is_list) and any(set(each) <= set(items.split(", ")) for each in now)


def breaks(facts: dict[str, set[str]]) -> Iterator[str]:
    widened = successors()
    everywhere = set[str]().union(*facts.values())
    for name, current in sorted(facts.items()):
        # An item may come out from behind a feature.
        current = current | facts[name.removesuffix("+features")]
        released = (SNAPSHOT / f"{name}.txt").read_text().splitlines()
        without_features = (SNAPSHOT / f"{name.removesuffix('+features')}.txt").read_text()
        current = with_moved_items(current, without_features, everywhere)
        added = current.difference(released)
        for fact in released:
            if widened.get(fact, fact) not in current and not requires_less(fact, added):
                alike = [each for each in added if each.startswith(f"{fact.split()[0]} ")]
                closest = difflib.get_close_matches(fact, alike, n=1)
                yield "\n".join([f"- {fact}", *(f"+ {each}" for each in closest)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds default/*.json and features/*.json")
    parser.add_argument("--write", action="store_true", help="record the facts, at a release")
    arguments = parser.parse_args()

    facts = current_facts(arguments.folder)
    if not facts:
        sys.exit(f"there is no JSON in {arguments.folder}/default")
    if arguments.write:
        for name, lines in facts.items():
            (SNAPSHOT / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    elif found := list(breaks(facts)):
        sys.exit("\n\n".join(["These released facts have stopped being true:", *found]))
    else:
        print(f"the released API holds in {', '.join(sorted(facts))}")


if __name__ == "__main__":
    main()
