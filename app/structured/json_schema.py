"""Checks callers' JSON schemas for what llguidance would miss, or crash on, and narrows them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import extend

from kvlens.app import limits
from kvlens.app.answers import Json
from kvlens.app.errors import ApiError

MAPS = "properties", "patternProperties", "$defs", "definitions"
LISTS = "anyOf", "oneOf", "allOf", "prefixItems", "items"
SINGLES = "items", "additionalItems", "additionalProperties"
BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and back references

# Draft 7 takes the schemas of later drafts too. Its uniqueItems takes quadratic time.
_META = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if key != "$schema"}
_META["properties"] = _META["properties"] | {
    "$defs": _META["properties"]["definitions"],
    "prefixItems": _META["properties"]["anyOf"],
}
_Validator = extend(Draft7Validator, {"uniqueItems": lambda *_: ()})  # type: ignore[no-untyped-call]
_WELL_FORMED = _Validator(_META)


def refusal(param: str, reason: str) -> ApiError:
    return ApiError(f"{param}: {reason[:400].rstrip('.')}.", param)


def check_schemas(schemas: Mapping[str, Any]) -> None:
    """That they are well formed, and together within the limits. The keys name their fields."""
    values, characters, texts = 0, 0, []
    for param, schema in schemas.items():
        level = [schema]
        for _ in range(limits.SCHEMA_DEPTH):
            if (values := values + len(level)) > limits.SCHEMA_VALUES:
                raise refusal(param, f"Schemas may have {limits.SCHEMA_VALUES} JSON values in all")
            level = [inner for value in level if value for inner in _inside(value)]
            if not level:
                break
        else:
            raise refusal(param, f"A schema's JSON may be {limits.SCHEMA_DEPTH} levels deep")
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            raise refusal(param, "A schema must have valid Unicode and finite numbers") from None
        if (characters := characters + len(text)) > limits.SCHEMA_BYTES:
            raise refusal(param, f"Schemas may have {limits.SCHEMA_BYTES} bytes in all")
        texts.append((param, text))
    _check_well_formed(tuple(texts))


def _inside(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


@lru_cache(32)  # an agent sends the same tools with every turn
def _check_well_formed(texts: tuple[tuple[str, bytes], ...]) -> None:
    for param, text in texts:
        if first := next(_WELL_FORMED.iter_errors(json.loads(text)), None):
            error = best_match([first])
            raise refusal(param, f"The schema is malformed at {error.json_path}: {error.message}")


def enforceable(schema: Json, param: str, closed: bool, lenient: bool) -> Json:
    """A copy of a checked schema, for llguidance.

    If `closed`, objects that list properties get no others, unless they say so. If `lenient`,
    patterns that cannot be enforced are left out.
    """
    root: Json = json.loads(json.dumps(schema))
    if "x-guidance" in root:
        raise refusal(param, "x-guidance is not supported")
    nodes, targets = _reachable(root, param)
    _check_finite(nodes, targets, param)
    closed = closed and not any(map(_combines, nodes))
    for node in nodes:
        for base in ("$schema", "$id"):  # either would have llguidance look outside the schema
            node.pop(base, None)
        listed, required = {*node.get("properties", ())}, {*node.get("required", ())}
        if len(listed - required) > (most := limits.OPTIONAL_PROPERTIES):
            raise refusal(param, f"An object may have {most} optional properties")
        if closed and "properties" in node and required <= listed:
            node.setdefault("additionalProperties", False)
        if lenient and BEYOND_REGULAR.search(node.get("pattern", "")):
            del node["pattern"]
    return root


def _combines(node: Json) -> bool:
    """Whether it may need properties that are listed elsewhere."""
    others = {"anyOf", "oneOf", "$ref", "minProperties"}
    return len(node.get("allOf", ())) > 1 or (
        not others.union(["allOf"]).isdisjoint(node) and bool({"properties", "required"} & {*node})
    )


def _children(node: Json) -> Iterator[Any]:
    for key, value in node.items():
        if key in MAPS and isinstance(value, dict):
            yield from value.values()
        elif key in LISTS and isinstance(value, list):
            yield from value
        elif key in SINGLES:
            yield value


def _reachable(root: Json, param: str) -> tuple[list[Json], dict[str, Any]]:
    """Every subschema, and what each $ref points at."""
    nodes: dict[int, Json] = {}
    targets: dict[str, Any] = {}
    starts, levels = [root], 0
    for start in starts:
        level = [start]
        while level := [node for node in level if isinstance(node, dict)]:
            # llguidance follows references on its stack. No path is longer than this sum.
            if (levels := levels + 1) > limits.SCHEMA_LEVELS:
                raise refusal(
                    param, f"A schema and its $refs may have {limits.SCHEMA_LEVELS} levels in all"
                )
            for node in level:
                nodes[id(node)] = node
                if (ref := node.get("$ref")) is not None and ref not in targets:
                    targets[ref] = target = _resolved(root, ref, param)
                    starts.append(target)
            level = [child for node in level for child in _children(node)]
    return list(nodes.values()), targets


def _resolved(root: Json, ref: str, param: str) -> Any:
    if ref != "#" and not ref.startswith("#/"):
        raise refusal(param, f"A $ref must start with #/, as nothing is fetched: {ref}")
    found: Any = root
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise refusal(param, f"This $ref points at nothing: {ref}") from None
    usual = re.fullmatch(r"#(/(\$defs|definitions)/[^/%]+)?", ref)  # and so checked already
    if not usual and not _WELL_FORMED.is_valid(found):
        raise refusal(param, f"This $ref points at no schema: {ref}")
    return found


def _check_finite(nodes: list[Json], targets: dict[str, Any], param: str) -> None:
    """Refuses a $ref that every value would have to follow for ever."""
    unmet: dict[int, set[int]] = {}
    needed_by = defaultdict(list)
    for node in nodes:
        needs = [need for need in _needs(node, targets) if all(isinstance(n, dict) for n in need)]
        unmet[id(node)] = set(range(len(needs)))
        for number, need in enumerate(needs):
            for option in need:
                needed_by[id(option)].append((id(node), number))
    finite = [key for key, numbers in unmet.items() if not numbers]
    for key in finite:
        for other, number in needed_by[key]:
            if unmet[other] == {number}:
                finite.append(other)
            unmet[other].discard(number)
    for ref, target in targets.items():
        if unmet.get(id(target)):
            raise refusal(param, f"{ref} refers to itself with no way to end")


def _needs(node: Json, targets: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of subschemas. To have a finite value, it needs one from each list to have one."""
    if "$ref" in node:
        yield [targets[node["$ref"]]]
    yield from ([part] for part in node.get("allOf", ()))
    yield from (node[key] for key in ("anyOf", "oneOf") if key in node)
    if node.get("type") in ("object", ["object"]):
        properties, others = node.get("properties", {}), node.get("additionalProperties")
        yield from ([properties.get(name, others)] for name in node.get("required", ()))
    if node.get("type") in ("array", ["array"]) and (least := int(node.get("minItems", 0))):
        items = node.get("items")
        listed = items if isinstance(items, list) else [*node.get("prefixItems", ()), items]
        yield from ([item] for item in listed[:least])
