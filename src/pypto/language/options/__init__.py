"""Options: scoped settings and tile shapes, and the few settings that belong to the whole process."""

from pypto.language.options.groups import (
    get_codegen_options,
    get_debug_options,
    get_host_options,
    get_operation_options,
    get_pass_options,
    get_verify_options,
    set_codegen_options,
    set_debug_options,
    set_host_options,
    set_operation_options,
    set_pass_options,
    set_verify_options,
)
from pypto.language.options.labels import current_label, set_semantic_label
from pypto.language.options.passes import (
    PassConfigs,
    get_pass_config,
    get_pass_configs,
    get_pass_default_config,
    set_pass_config,
    set_pass_default_config,
)
from pypto.language.options.process import (
    current_print_options,
    get_global_config,
    set_global_config,
    set_print_options,
)
from pypto.language.options.records import ConvTile, CubeTile, TileL0Info, TileL1Info
from pypto.language.options.scopes import get_current_scope, options, set_options
from pypto.language.options.stack import get_options_tree, is_set, lookup, reset_options, scope, set_defaults
from pypto.language.options.tiles import (
    get_conv_tile_shapes,
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    set_conv_tile_shapes,
    set_cube_tile_shapes,
    set_matrix_size,
    set_vec_tile_shapes,
)
