import json
from pathlib import Path

import onnx
import pytest
from helpers import manifest, parse, parts_of, save

import graphcut


def chain(*names, ops=()):
    """Return a chain of nodes with these names."""
    ops = [*ops, *["Neg"] * len(names)]
    lines = [f'["{name}"] v{i + 1} = {ops[i]}(v{i})' for i, name in enumerate(names)]
    return parse(f"g (float[4] v0) => (float[4] v{len(names)}) {{ {' '.join(lines)} }}")


def split(model, **options):
    graphcut.split(save(model), "out", validate=False, **options)
    return parts_of("out")


LAYERS = [f"/enc/layer.{n}/Neg" for n in (0, 1, 2, 10)]


def test_patterns_match_whole_components():
    parts = split(chain(*LAYERS), tags={"one": "layer/1", "ends": "layer.{0,10}", "two": "enc.*.2"})
    assert parts == {
        "ends.0": LAYERS[:1],
        "one": LAYERS[1:2],
        "two": LAYERS[2:3],
        "ends.1": LAYERS[3:],
    }


@pytest.mark.parametrize("order", [1, -1])
def test_the_most_specific_pattern_wins(order):
    tags = dict([("rest", "enc"), ("low", "enc.layer.{0..1}"), ("first", "layer.0")][::order])
    assert split(chain(*LAYERS), tags=tags) == {
        "first": LAYERS[:1],
        "low": LAYERS[1:2],
        "rest": LAYERS[2:],
    }


def test_op_and_regex_patterns():
    parts = split(
        chain(*LAYERS, ops=["Erf"]), tags={"rest": "*", "host": "op:erf", "last": r"re:\.10/"}
    )
    assert parts == {"host": LAYERS[:1], "rest": LAYERS[1:3], "last": LAYERS[3:]}


def test_the_node_itself_is_no_scope(cli):
    ran = cli("split", save(chain(*LAYERS)), "--tag", "n=Neg")
    assert ran.code == 2 and "matches no node" in ran.err


def test_a_pattern_that_matches_nothing_suggests_scopes(cli):
    ran = cli("split", save(chain(*LAYERS)), "--tag", "low=enc.layers.{0..2}")
    assert ran.code == 2
    assert ran.err.startswith("error: tag 'low' matches no node: enc.layers.{0..2}\n")
    assert "       nearest scopes: enc.layer.0" in ran.err


def test_a_huge_range_is_refused(cli):
    ran = cli("split", save(chain(*LAYERS)), "--tag", "a=layer.{0..999999}.{0..999999}")
    assert ran.code == 2 and "limit" in ran.err


def test_bare_tags_take_the_first_level_with_several_scopes():
    model = chain("/m/a/x/N", "/m/a/y/N", "/m/a/N", "/m/b/N")
    assert list(split(model)) == ["m.a", "m.b"]
    assert list(split(model, depth=2)) == ["m.a.x", "m.a.y", "m.b"]


def test_dotted_names_and_repeated_prefixes():
    assert list(split(chain("net.block.0.Neg", "net.block.1.Neg"))) == [
        "net.block.0",
        "net.block.1",
    ]
    assert list(split(chain("/layer1/layer1.0/N", "/layer1/layer1.1/N"))) == [
        "layer1.0",
        "layer1.1",
    ]


def test_dynamo_scopes_without_the_placeholder():
    model = chain("n0", "n1", "n2")
    scopes = [
        ["_empty_nn_module_stack_from_metadata_hook"],
        ["", "lm", "lm.body"],
        ["", "lm", "lm.head"],
    ]
    for node, scope in zip(model.graph.node, scopes, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr([*scope, "neg"]))
    assert list(split(model)) == ["lm.body", "lm.head"]


def test_sources_of_tags_in_order_of_precedence():
    model = chain("/a/N", "/b/N", "/c/N")
    nodes = model.graph.node
    for node, stage in zip(nodes, (0, 0, 1), strict=True):
        node.device_configurations.add(configuration_id="c", pipeline_stage=stage)
    assert split(model) == {"0": ["/a/N", "/b/N"], "1": ["/c/N"]}
    onnx.helper.set_model_props(model, {"split_assignments": "a=0;b=1;c=1"})
    assert split(model) == {"0": ["/a/N"], "1": ["/b/N", "/c/N"]}
    for key, tags in (("layer_ann", "xxy"), ("graphcut.tag", "pqr")):
        for node, tag in zip(nodes, tags, strict=True):
            node.metadata_props.add(key=key, value=tag)
        assert list(split(model)) == sorted(set(tags))
    assert list(split(model, tags="p,c")) == ["p", "c"]


def test_independent_parts_follow_the_order_of_the_tags():
    model = parse(
        'g (float[4] x) => (float[4] y, float[4] z) { ["/a/y"] y = Neg(x)  ["/b/z"] z = Exp(x) }'
    )
    assert list(split(model, tags="b, a")) == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", b'{"low": "layer.{0..1}", "high": ["layer.2", "layer.10"]}'),
        (
            "T.JSON",
            b'\xef\xbb\xbf{\r\n"low": " Layer.{0..1} ",\r\n\r\n"high": ["layer.2", "layer.10"]}\r\n',
        ),
        ("t.TOML", b'\xef\xbb\xbflow = "layer.{0..1}"\r\rhigh = ["layer.2", "layer.10"]'),
    ],
)
def test_tags_files_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert split(chain(*LAYERS), tags=name) == {"low": LAYERS[:2], "high": LAYERS[2:]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", b'{\n"a": "enc",\n}', "line 3"),
        ("t.toml", b'a = "enc"\nb = \n', "line 2"),
        ("t.json", '{"a": "enc"}'.encode("utf-16"), "not UTF-8"),
        ("t.json", b'{"a": "enc", "a": "layer"}', "given twice"),
        ("t.json", b'["enc"]', "map each name"),
        ("t.json", b'{"a": 3}', "tag 'a'"),
        ("t.toml", b'a.b = "enc"', "quote a name"),
        ("t.json", b"[" * 100_000, "nested too deep"),
    ],
    ids=range(8),
)
def test_bad_tags_files(cli, name, content, message):
    Path(name).write_bytes(content)
    ran = cli("split", save(chain(*LAYERS)), "--tags", name)
    assert ran.code == 2 and message in ran.err and name in ran.err


def test_tag_names_cannot_leave_the_folder_or_collide():
    names = ["../up", "parent", "Parent", "a/b", "a_b", "A_B", "nul", "x" * 300, "\x1b[31m"]
    model = chain(*(f"/s{n}/N" for n in range(len(names))))
    Path("t.json").write_text(json.dumps({name: f"s{n}" for n, name in enumerate(names)}))
    assert graphcut.split(save(model), "out", tags="t.json").validation.exact
    files = [part["file"] for part in manifest("out")["parts"]]
    assert len({file.lower() for file in [*files, "parent.onnx"]}) == len(names) + 1
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(
        [*files, "parent.onnx", "manifest.json"]
    )
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out", "t.json"]


def test_names_stay_text_in_the_terminal_and_in_dot(cli):
    model = chain("/a/N", "/b/N")
    model.graph.node[0].name = '/[bold]\x1b[2J"/N'
    ran = cli("split", save(model), "--tags", "--no-validate", "--dump-dir", "dump")
    assert "\x1b" not in ran.out and "[bold]\\x1b[2J" in ran.out
    assert '/[bold] [2J\\"/N' in Path("dump/01-sort.dot").read_text()
