"""Every private name of another library that xkern uses, by the test that fails when it loses its effect."""

import ast

import pytest

from tests.commands import ROOT

CALLS, HOOKS = "project/test_private_calls.py::test_", "hooks/test_"
PRIVATE_NAMES = {
    # PyTorch
    f"{CALLS}the_vendor_kernels_take": """_scaled_dot_product_cudnn_attention _flash_attention_forward
        _scaled_dot_product_cudnn_attention_backward _flash_attention_backward""",
    "torch_api/test_sdpa_drop_in.py::test_behind_pytorchs": """_scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_backward""",
    f"{CALLS}the_quick_cuda_calls": "_C _cuda_getDevice _cuda_getCurrentRawStream _dynamo _empty_strided_cuda",
    f"{CALLS}the_sign_of_a_custom_function": "_is_fwd_grad_enabled _checkpoint_without_reentrant_generator _impl",
    f"{CALLS}the_signs_of_tracing": """_are_functorch_transforms_active _current_level _is_any_autocast_enabled
        _is_tracing _len_torch_dispatch_stack _python_dispatch""",
    "torch_api/test_torch_ranks.py::test_only_a_compiled": "_is_exporting_flag",
    f"{CALLS}the_compilers_guards": "TensorGuards",
    f"{CALLS}a_mode_can_step_aside": "_get_current_dispatch_mode _pop_mode_temporarily",
    "parallel/test_overlap.py::test_what_hides_behind_one_kernel": "_start_coalescing _end_coalescing",
    f"{CALLS}the_compiler_knows_ordered_ops": "_functorch _library",
    f"{CALLS}groups_and_fsdp_buckets": """_resolve_process_group _get_backend _device_types _timeout _get_fsdp_state
        _fsdp_param_group""",
    f"{CALLS}an_untracked_alias": "_construct_storage_from_data_pointer",
    f"{CALLS}symmetric_memory": "_symmetric_memory",
    f"{CALLS}the_hooks_of_a_module": """_call_impl _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks _global_backward_hooks _global_backward_pre_hooks""",
    f"{CALLS}the_state_of_autograd": """_current_graph_task_id _version _autograd _top_saved_tensors_default_hooks
        _pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks""",
    f"{CALLS}an_ops_arguments": "_schema _pytree _assert_async",
    f"{HOOKS}trainer.py::test_training_evaluating": "_get_default_group",
    f"{HOOKS}feedback.py::test_heads_that_take_turns": "foreach_reduce",
    # JAX, jax-triton and Triton
    f"{CALLS}jaxs_cudnn_primitives": "_src _dot_product_attention_fwd_p _dot_product_attention_bwd_p",
    f"{CALLS}jaxs_cpu_collectives": "_jax",
    "compile_gluon.py::": "_core _convert_to_ir_values _reinterpret _runtime",
    "lower_jax.py::": "TritonKernel get_or_create_triton_kernel",
    "ops/test_addcmul.py::": "_patch_lang",
    # flash-attn
    "torch_api/test_drop_ins.py::": "_flash_attn_forward _flash_attn_backward",
    "attention/test_attention.py::": "_flash_attn_fwd _flash_attn_bwd",
    # transformers, accelerate and peft
    f"{HOOKS}enable.py::test_right_or_refused": "_attn_implementation _supports_flash_attn _supports_sdpa",
    f"{HOOKS}enable.py::test_a_loss_that_is_set_after": "_loss_function",
    f"{HOOKS}enable_composes.py::test_other_adapters": "_pre_forward_hook",
    f"{HOOKS}user_code.py::test_code_that_comes_after": "_gradient_checkpointing_func",
    f"{HOOKS}generate.py::test_all_ranks_stop": "_get_stopping_criteria",
    f"{HOOKS}trainer.py::test_training": "_get_num_items_in_batch _track_num_input_tokens _is_accelerate_prepared",
    # diffusers
    f"{HOOKS}diffusers.py::": """_AttentionBackendRegistry _attention_backend _backends _cp_plan _diffusers_hook
        _parallel_config _modules""",
    f"{HOOKS}pipelines.py::test_a_cache_decides": "_should_compute_remaining_blocks _modeling_parallel",
    # Python's own os.environ
    "torch_api/test_binding.py::test_checks_and_switches": "_data",
}
# A named tuple's are public, and the others are parts of xkern's own names.
NOT_PRIVATE = "_asdict _field_defaults _fields _make _replace _array _bits _func _hifloat _kvpacked _qkvpacked _scales"
NOT_PRIVATE += " _b _h _k _q"  # the ends of strides' names


def names_in_the_source():
    """Those that it uses, and those that it defines."""
    used, own = set(), set()
    for path in (x for top in ("xkern", "torch_api", "jax_api") for x in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
                used.add(node.attr)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(getattr(node, "attr", None) or node.id)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
                used.add(node.value)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(("xkern", "torch_api", "jax_api")):
                used |= {*node.module.split("."), *(x.name for x in node.names)}
    return used, own


def test_the_list_is_whole_and_holds_nothing_else():
    (used, own), listed = names_in_the_source(), set(" ".join(PRIVATE_NAMES.values()).split())
    private = {name for name in used - own if name.startswith("_") and not name.startswith("__")}
    assert sorted(private - listed - set(NOT_PRIVATE.split())) == [] and sorted(listed - used) == []


@pytest.mark.parametrize("test", PRIVATE_NAMES)
def test_the_listed_test_exists(test):
    path, name = test.split("::")
    assert (name and f"def {name}") in (ROOT / "tests" / path).read_text()
