"""What `with_mesh` adds to Keras's metrics and optimizers."""

from typing import Any

from meshwright.frontends.keras import check_backend, move
from meshwright.sharding.placement import replicated
from meshwright.variables.creation import layout_on


def metric(cls: Any) -> dict[str, Any]:
    """The members of a metric's subclass. Some metrics add variables at their first update."""
    check_backend()

    def settle(self: Any, *args: Any, **kwargs: Any) -> None:
        for variable in self.variables:
            move(variable, replicated(self.mesh))

    def add_variable(self: Any, *args: Any, **kwargs: Any) -> Any:
        variable = cls.add_variable(self, *args, **kwargs)
        if self.mesh is not None:
            move(variable, variable._layout or replicated(self.mesh))
        return variable

    return {"_settle": settle, "add_variable": add_variable}


def optimizer(cls: Any) -> dict[str, Any]:
    """The members of an optimizer's subclass. It makes its state when it is built."""

    def add_variable_from_reference(
        self: Any, reference_variable: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.mesh is not None:
            # Keras gives optimizer state the layout that its variable is known to have.
            value, path = reference_variable.value, reference_variable.path
            move(reference_variable, layout_on(self.mesh, value, path))
        return cls.add_variable_from_reference(self, reference_variable, *args, **kwargs)

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        cls.build(self, *args, **kwargs)
        # Some optimizers, such as Nadam, also make variables without `add_variable`.
        for variable in self.variables if self.mesh is not None else ():
            move(variable, variable._layout or replicated(self.mesh))

    added = {"add_variable_from_reference": add_variable_from_reference, "build": build}
    return metric(cls) | added
