import re

import pytest

from castscan.errors import CastscanError
from castscan.params import Params, load_params
from castscan.params.error_messages import iter_sections
from castscan.params.recipe import Recipe
from castscan.params.section import DETECTORS
from castscan.project.create import build_project_params
from scripts import parameters_page


@pytest.fixture
def params_loader(tmp_path):
    def write_and_load_params(content):
        path = tmp_path / "params.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_params(path)

    return write_and_load_params


@pytest.mark.parametrize(
    "text",
    [
        "pinpoint:\n  steps: 2000\n  rate: 0.001\n  enabled: false\n",
        "\ufeff---\r\npinpoint:\r\n    steps: 2_000  \r\n    rate: 1e-3 # lower\r\n    enabled: False",
        "pinpoint: {steps: '2000', rate: .001, enabled: no}\nmeasure:\ndata:\n  ignore:\n  rename:\n",
        "pinpoint: {steps: 2e3, rate: 1.0E-3, enabled: off}",
        "pinpoint: {steps: 02000, rate: 0.0010, enabled: FALSE}",
    ],
)
def test_equivalent_yaml_notations_load_equal_params(params_loader, text):
    expected = Params.model_validate({"pinpoint": {"steps": 2000, "rate": 0.001, "enabled": False}})
    assert params_loader(text).model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seed: 1\npinpoint:\n  step: 5", "line 3: unknown key `pinpoint.step`. Did you mean `pinpoint.steps`?"),
        ("pinpiont:\n  steps: 5", "Did you mean `pinpoint`?"),
        ("Seed: 5", "Did you mean `seed`?"),
        ("pinpoint: {optimizer: sgd}", "Did you mean `pinpoint.optimiser`?"),
        ("pinpoint: {phases: [{shar: 1}]}", "Did you mean `pinpoint.phases.0.share`?"),
        ("augment:\ncopies: 3", "indentation: there is `augment.copies`"),
        ("augment.copies: 3", "Write it as a section"),
        ("split: {zzz: 1}", "The valid keys are val, test, "),
        ("split: {val: 20}", "`split.val` is 20: expected a number (above 0, below 1)"),
        ("split: {val: 20%}", "Write 20% as 0.2"),
        ("split:\n  val: 0,2", "a point for decimals"),
        ("split: {val: .nan}", "expected a number (above 0, below 1)"),
        ("measure: {mm_per_pixel: 0.1 mm}", "no commas or units"),
        ("measure: {mm_per_pixel: None}", "Write null"),
        ("measure: {mm_per_pixel: true}", "is true: expected a number"),
        ("pinpoint: {rate: true}", "`pinpoint.rate` is true: expected a number"),
        ("pinpoint: {phases: [{batch: 2.000}]}", "`pinpoint.phases.0.batch` is 2.000: write 2 or 2000"),
        ("pinpoint: {steps: 2.000}", "write 2 or 2000"),
        ("pinpoint:\n  steps:\n", "`pinpoint.steps` is empty: expected an integer (at least 1"),
        ("pinpoint:\n  steps:5", "a colon and then a space"),
        ("plan: {window: 100}", "a multiple of 32"),
        ("denoise: {filter: Gausian}", "Did you mean gaussian?"),
        ("transfer: {detectors: pinpoint}", "Write it as [pinpoint]"),
        ("data: {ignore: [7]}", "Put it in quotes"),
        ("seed: 1\nsplit:\n\tval: 0.2", "line 3"),
        ("split:\n\tval: 0.2", "not tabs"),
        ("seed:\xa01\nsplit:\n  val: 0.2", "Line 1 has a no-break space"),
        ("seed: 1\nseed: 2", 'line 2: found duplicate key "seed"'),
        ("seed: !!python/object/apply:os.getpid []", "expected an integer"),
        ("seed: 1".encode("utf-16"), "Save it again as UTF-8"),
        ("verdict: {rules: {hole: {ignore_below_mm: 1}}}", "needs `measure.mm_per_pixel`"),
        ("verdict: {rules: {hole: {ignore_bellow_mm: 1}}}", "Did you mean `verdict.rules.hole.ignore_below_mm`?"),
        ("# nothing", "is empty"),
        ("k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)), "50,000 values"),
        ("seed: " + "[" * 600, "nested too deeply"),
        ("#" * 300_000, "exceeds the size limit"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_params_raise_descriptive_errors(params_loader, text, expected_message):
    with pytest.raises(CastscanError) as error:
        params_loader(text)
    assert expected_message in str(error.value)


def test_all_errors_are_reported_in_line_order(params_loader):
    with pytest.raises(CastscanError, match=r"line 1: .*bench.*\n.*line 2: .*sed.*\n.*line 3: .*split.val"):
        params_loader("bench: {batch: 1}\nsed: 1\nsplit: {val: 2}")


def test_parameters_page_is_current():
    assert parameters_page.PAGE_PATH.read_text() == parameters_page.render_page(), (
        "./run python -m scripts.parameters_page"
    )


def iter_sections_recursively(model):
    yield model
    for field in model.model_fields.values():
        for section in iter_sections(field.annotation):
            yield from iter_sections_recursively(section)


@pytest.mark.parametrize(
    "override",
    [
        "pinpoint.learning_rate=0.001",
        "augment.augmentation_count=3",
        "plan.crop_size=64",
        "frcnn.phases=[{step_fraction: 2}]",
        "verdict.rules.hole={allowed_count: 0}",
    ],
)
def test_field_name_is_rejected_as_key(params_loader, override):
    key, value = override.split("=")
    text = "".join(f"{segment}: {{" for segment in key.split(".")).removesuffix("{") + value + "}" * key.count(".")
    with pytest.raises(CastscanError, match=f"line 1: unknown key `{key}"):
        params_loader(text)
    with pytest.raises(CastscanError, match=f"--set: unknown key `{key}"):
        build_project_params([], None, [override])


def test_field_name_is_never_suggested(params_loader):
    with pytest.raises(CastscanError) as error:
        params_loader("pinpoint: {learning_rat: 0.1}\nsplit: {zzz: 1}\ncrop_size: 64")
    assert not re.search(r"learning_rate|val_fraction|plan\.crop_size", str(error.value))


def test_parameters_page_shows_only_aliases():
    page = parameters_page.render_page()
    for section in iter_sections_recursively(Params):
        for name, field in section.model_fields.items():
            if field.alias:
                assert f"| `{field.alias}` |" in page and f"`{name}`" not in page


def test_overridden_recipe_fields_keep_their_aliases():
    for detector in DETECTORS:
        fields = type(Params().get_recipe(detector)).model_fields
        assert all(fields[name].alias == field.alias for name, field in Recipe.model_fields.items())
