"""The trainer that runs inside each pod."""

import logging

from trainmaster_trainer.runtime.driver import hide_libraries_that_need_a_driver

# Here, so that it comes before any library in every process and command.
hide_libraries_that_need_a_driver()
# transformers imports torchao, which then remarks on kernels and enums that nothing here uses.
logging.getLogger("torchao").setLevel(logging.ERROR)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
