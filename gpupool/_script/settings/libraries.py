"""The settings and registries of well-known packages. NumPy's, torch's and JAX's flags are their backends' business.

Few of these packages have a public way to list what was registered, so this is the one home of their private names.
If a version lacks one, its entry carries nothing.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from gpupool._compat import registries
from gpupool._script import comparing
from gpupool._script.settings.entry import Entry, Part, home_of, restate
from gpupool._script.sources import is_users


def _pytrees(trees: Any) -> Iterator[Part]:
    for cls, (flatten, unflatten) in list(trees._registry.items()):
        if not (is_users(cls) or is_users(flatten)):
            continue
        captured = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
        if flatten.__module__ == trees.__name__ and "data_fields" in captured:
            how = "register_dataclass", (captured["data_fields"], captured["meta_fields"])
        elif flatten.__module__ == trees.__name__ and "flatten_with_keys" in captured:
            how = "register_pytree_with_keys", (captured["flatten_with_keys"], unflatten)
        elif hasattr(cls, "tree_flatten_with_keys"):
            how = "register_pytree_with_keys_class", ()  # type: ignore[assignment]
        else:
            how = "register_pytree_node", (flatten, unflatten)
        yield Part((cls, *how), home_of(cls))


def _register_pytree(trees: Any, registration: tuple[type, str, tuple[Any, ...]]) -> None:
    cls, function, arguments = registration
    if cls not in trees._registry:
        if function == "register_dataclass":  # by keyword, since JAX has changed their order
            trees.register_dataclass(cls, data_fields=arguments[0], meta_fields=arguments[1])
        else:
            getattr(trees, function)(cls, *arguments)
        registries.allow_pytree_again(trees, cls)


def _env_specs(gymnasium: Any) -> Iterator[Part]:
    specs = dict(gymnasium.registry)
    scalars = {str, int, float, bool, type(None)}
    plain = {
        name: spec
        for name, spec in specs.items()
        if isinstance(spec.entry_point, str) and scalars.issuperset(map(type, spec.kwargs.values()))
    }
    yield Part(plain)
    yield from (Part({name: spec}) for name, spec in specs.items() if name not in plain)


def _register_envs(gymnasium: Any, specs: dict[str, Any]) -> None:
    # A package such as ale_py registers its envs again when the worker imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    gymnasium.registry.update(specs)


def _array_hooks(numpy: Any) -> Iterator[Part]:
    """Those of NumPy's options that hold functions. Its backend carries the others."""
    if formatter := numpy.get_printoptions()["formatter"]:
        yield Part((formatter, None, {}))
    if handler := numpy.geterrcall():
        yield Part((None, handler, numpy.geterr()))


def _set_array_hooks(numpy: Any, hooks: tuple[Any, Any, dict[str, str]]) -> None:
    formatter, handler, actions = hooks
    if formatter:
        numpy.set_printoptions(formatter=formatter)
    else:
        numpy.seterrcall(handler)
        numpy.seterr(**actions)


def _rc_params(matplotlib: Any) -> Iterator[Part]:
    # Reading "backend" through the mapping would choose one, and so load a GUI toolkit.
    first = dict(dict.items(matplotlib.rcParamsOrig))
    for name, value in list(dict.items(matplotlib.rcParams)):
        is_changed = value is not first.get(name) and not comparing.same(value, first.get(name))
        if is_changed and (name != "backend" or isinstance(value, str)):
            yield Part((name, value))


def _set_rc_param(matplotlib: Any, pair: tuple[str, Any]) -> None:
    name, value = pair
    if name == "backend" and not value.startswith("module://matplotlib_inline"):  # which needs the notebook's kernel
        matplotlib.use(value, force=False)
    elif name not in ("backend", "interactive"):
        dict.__setitem__(matplotlib.rcParams, name, value)


def _pandas_options(pandas: Any) -> Iterator[Part]:
    config = sys.modules["pandas._config.config"]
    for name, option in list(config._registered_options.items()):
        value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        if not comparing.same(value, option.defval):
            yield Part((name, value))


def _set_pandas_option(pandas: Any, pair: tuple[str, object]) -> None:
    with warnings.catch_warnings():  # the parent has been told if it is deprecated
        warnings.simplefilter("ignore")
        pandas.set_option(*pair)


def _accessors(pandas: Any) -> Iterator[Part]:
    for kind in "DataFrame", "Series", "Index":
        owner = getattr(pandas, kind)
        for name in list(owner._accessors):
            if is_users(accessor := getattr(vars(owner).get(name), "_accessor", None)):
                yield Part((kind, name, accessor))


def _register_accessor(pandas: Any, triple: tuple[str, str, type]) -> None:
    kind, name, accessor = triple
    if not hasattr(getattr(pandas, kind), name):
        getattr(pandas.api.extensions, f"register_{kind.lower()}_accessor")(name)(accessor)


def _resolver_table() -> dict[str, Any]:
    table: dict[str, Any] = sys.modules["omegaconf.basecontainer"].BaseContainer._resolvers
    return table


def _register_resolver(omegaconf: Any, pair: tuple[str, Any]) -> None:
    if pair[0] not in _resolver_table():
        registries.allow_resolver_again(omegaconf.OmegaConf, _resolver_table, pair[0])
        _resolver_table()[pair[0]] = pair[1]


_YAML_TABLES = "yaml_constructors", "yaml_multi_constructors", "yaml_representers", "yaml_multi_representers"
_YAML_CLASSES = "SafeLoader", "FullLoader", "UnsafeLoader", "Loader", "SafeDumper", "Dumper"


def _yaml_hooks(yaml: Any) -> Iterator[Part]:
    """A loader has a table of its own only once something has been added to it."""
    for name in *_YAML_CLASSES, *(f"C{name}" for name in _YAML_CLASSES):
        owner = getattr(yaml, name, object)
        for table in vars(owner).keys() & _YAML_TABLES:
            inherited = getattr(super(owner, owner), table)
            for key, hook in list(getattr(owner, table).items()):
                if inherited.get(key) is not hook:
                    adder = "add_" + table.removeprefix("yaml_").removesuffix("s")
                    yield Part((name, adder, (key, hook)), home_of(key) if isinstance(key, type) else ())
        for first, rules in vars(owner).get("yaml_implicit_resolvers", {}).items():
            for tag, pattern in rules:
                if (tag, pattern) not in yaml.resolver.Resolver.yaml_implicit_resolvers.get(first, ()):
                    yield Part((name, "add_implicit_resolver", (tag, pattern, [first])))


def _flags(flags: Any) -> Iterator[Part]:
    values = flags.FLAGS
    if values.is_parsed():
        yield Part(None)
    for module, defined in values.flags_by_module_dict().items():
        for flag in defined:
            # absl files the script's flags under its path. Those of a module wait for the module to define them.
            if module not in sys.modules or module == "__main__":
                yield Part((flag.name, vars(flag) | {"validators": []}, type(flag)))
            elif flag.present or not flag.using_default_value or not comparing.same(flag.value, flag.default):
                state = {name: vars(flag)[name] for name in ("_value", "present", "using_default_value")}
                yield Part((flag.name, state, None), (module,))


def _set_flag(flags: Any, triple: tuple[str, dict[str, Any], Any] | None) -> None:
    if triple is None:
        flags.FLAGS.mark_as_parsed()
        return
    name, state, cls = triple
    if name not in flags.FLAGS:
        flag = object.__new__(cls)
        vars(flag).update(state, allow_override=True)  # an initializer may define it again
        flags.FLAGS[name] = flag
        flags.FLAGS.register_flag_by_module(sys.argv[0], flag)
    vars(flags.FLAGS[name]).update({key: state[key] for key in ("_value", "present", "using_default_value")})


def _auto_classes(_: Any) -> Iterator[Part]:
    for name in [name for name in list(sys.modules) if name.startswith("transformers.models.auto.")]:
        for attribute, table in list(vars(sys.modules[name]).items()):
            if attribute.startswith("REGISTERED_") or attribute.endswith("_MAPPING"):
                added = table if type(table) is dict else vars(table).get("_extra_content", {})
                yield from (Part((name, attribute, key, value), (name,)) for key, value in list(added.items()))


def _register_auto_class(_: Any, registration: tuple[str, str, object, object]) -> None:
    module, attribute, key, value = registration
    table = getattr(sys.modules[module], attribute)
    (table if type(table) is dict else table._extra_content).setdefault(key, value)


def _coverage(multiprocessing: Any) -> Iterator[Part]:
    if hasattr(multiprocessing, "_coverage$patched"):  # it has been asked to follow multiprocessing's children
        yield Part(os.environ["COVERAGE_RCFILE"])


def _start_coverage(multiprocessing: Any, file: str) -> None:
    if not hasattr(multiprocessing, "_coverage$patched") or not sys.modules["coverage"].Coverage.current():
        os.environ["COVERAGE_RCFILE"] = file
        measurement = importlib.import_module("coverage").Coverage(data_suffix=True, auto_data=True)
        measurement._warn_preimported_source = False
        measurement.start()


ENTRIES = {
    "coverage": Entry("multiprocessing", _coverage, _start_coverage),
    "NumPy's options": Entry("numpy", _array_hooks, _set_array_hooks, r"numpy\.(seterr|set_printoptions)"),
    "JAX's pytrees": Entry("jax._src.tree_util", _pytrees, _register_pytree, r"jax\.tree_util\.register_"),
    "Gymnasium's registry": Entry("gymnasium", _env_specs, _register_envs, r"gymnasium\.(.+\.)?register"),
    "Matplotlib's rcParams": Entry(
        "matplotlib",
        _rc_params,
        _set_rc_param,
        r"matplotlib\.(.+\.)?(use|switch_backend|rc|rcdefaults|rc_file|rcParams.*)$|seaborn\.set",
        restate,
    ),
    "pandas' options": Entry("pandas", _pandas_options, _set_pandas_option, r"pandas\.(re)?set_option", restate),
    "pandas' accessors": Entry("pandas", _accessors, _register_accessor, r"pandas\..+\.register_\w+_accessor"),
    "OmegaConf's resolvers": Entry(
        "omegaconf",
        lambda _: [Part(pair) for pair in _resolver_table().items() if not pair[0].startswith("oc.")],
        _register_resolver,
        r"omegaconf\.OmegaConf\.",
    ),
    "Hydra's config": Entry(
        "hydra.core.hydra_config",
        lambda hydra: [Part(hydra.HydraConfig.instance().cfg)] if hydra.HydraConfig.initialized() else [],
        lambda hydra, config: setattr(hydra.HydraConfig.instance(), "cfg", config),
    ),
    "PyYAML's constructors": Entry(
        "yaml",
        _yaml_hooks,
        lambda yaml, hook: getattr(getattr(yaml, hook[0]), hook[1])(*hook[2]),
        r"yaml\.(\w+\.)?add_(?!path)",
    ),
    "absl's flags": Entry("absl.flags", _flags, _set_flag, r"absl\.(flags|app)\."),
    "transformers' Auto classes": Entry(
        "transformers", _auto_classes, _register_auto_class, r"transformers\.(.+\.)?Auto\w+\.register"
    ),
}
