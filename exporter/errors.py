"""The errors that users see. Each message names the cause and, where there is one, the fix."""


class ExporterError(Exception):
    """Base of every expected failure. `exit_code` is what the commands exit with."""

    exit_code = 1


class InputError(ExporterError):
    """Wrong usage, or an input that cannot be used."""

    exit_code = 2


class PixelLimitError(InputError):
    """An image's header states more pixels than may be decoded."""


class ImageRejectedError(InputError):
    """A server will not take one image. Others may still be sent."""


class CheckError(ExporterError):
    """A model was built or run, and the result cannot be trusted."""


class SetupError(InputError):
    """A driver or a library on this machine cannot be used. `fix` is the command or the step that corrects it."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}. To fix it: {self.fix}" if self.fix else self.cause
