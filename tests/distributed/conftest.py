import pytest
import torch.distributed as dist


@pytest.fixture
def alone():
    """The name of a group of this process alone."""
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()
