"""Stand-ins for CTK's widgets. Their setters are not slots, so Python has only the properties."""

from PySide6 import QtCore, QtGui, QtWidgets

from host.pythonqt import define_property


class ctkSliderWidget(QtWidgets.QWidget):
    """A slider that, like CTK's, has no signal for the mouse release, and `slider()` is not invokable."""

    valueChanged = QtCore.Signal(float)
    valueIsChanging = QtCore.Signal(float)

    decimals = define_property(int, 2, "_apply_range")
    singleStep = define_property(float, 1.0, "_apply_range")
    pageStep = define_property(float, 10.0)
    prefix = define_property(str, "", "_update_children")
    suffix = define_property(str, "", "_update_children")
    tracking = define_property(bool, True)
    spinBoxVisible = define_property(bool, True, "_update_children")

    def __init__(self, parent: QtWidgets.QWidget | None = None):
        super().__init__(parent)
        self._low, self._high, self._position, self._value_at_press = 0.0, 99.99, 0.0, None
        self._slider, self._box = QtWidgets.QSlider(QtCore.Qt.Horizontal), QtWidgets.QDoubleSpinBox()
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._slider)
        layout.addWidget(self._box)
        self._update_children()

    def setValue(self, value: float):
        value_at_press, self._value_at_press = self._value_at_press, None
        self._move_handle(value)
        self._value_at_press = value_at_press

    def _set_minimum(self, value):
        self._low, self._high = value, max(value, self._high)
        self._apply_range()

    def _set_maximum(self, value):
        self._low, self._high = min(value, self._low), value
        self._apply_range()

    minimum = QtCore.Property(float, lambda self: self._low, _set_minimum)
    maximum = QtCore.Property(float, lambda self: self._high, _set_maximum)
    value = QtCore.Property(
        float, lambda self: self._position if self._value_at_press is None else self._value_at_press, setValue
    )

    def _apply_range(self):
        self._low, self._high = round(self._low, self.decimals), round(self._high, self.decimals)
        if self.singleStep <= 0 or max(-self._low, self._high) / self.singleStep >= 2**31:
            raise ValueError("CTK would ignore this step: the range, in steps, must fit 32 bits")
        self.setValue(self._position)

    def _move_handle(self, value):
        previous, self._position = self._position, min(max(value, self._low), self._high)
        self._update_children()
        if self._position != previous:
            if not self.tracking:
                self.valueIsChanging.emit(self._position)
            if self._value_at_press is None:
                self.valueChanged.emit(self._position)

    def _press_handle(self):
        self._value_at_press = None if self.tracking else self._position

    def _release_handle(self):
        value_at_press, self._value_at_press = self._value_at_press, None
        if value_at_press not in (None, self._position):
            self.valueChanged.emit(self._position)

    def _update_children(self):
        self._slider.setRange(round(self._low / self.singleStep), round(self._high / self.singleStep))
        self._slider.setValue(round(self._position / self.singleStep))
        self._box.setDecimals(self.decimals)
        self._box.setRange(self._low, self._high)
        self._box.setValue(self._position)
        self._box.setPrefix(self.prefix)
        self._box.setSuffix(self.suffix)
        self._box.setHidden(not self.spinBoxVisible)


class ctkCollapsibleButton(QtWidgets.QAbstractButton):
    """A collapsible box. It clips its children, whereas CTK hides them."""

    contentsCollapsed = QtCore.Signal(bool)
    _HEADER_HEIGHT = 24

    def __init__(self, parent: QtWidgets.QWidget | None = None):
        super().__init__(parent)
        self.setSizePolicy(QtWidgets.QSizePolicy.Preferred, QtWidgets.QSizePolicy.Preferred)
        self.setContentsMargins(0, self._HEADER_HEIGHT, 0, 0)
        self.setCheckable(True)
        self.setChecked(True)
        self.toggled.connect(self._on_toggled)

    collapsed = QtCore.Property(
        bool, lambda self: not self.isChecked(), lambda self, on: self.setChecked(not on)
    )

    def _on_toggled(self, expanded):
        self.setMaximumHeight((1 << 24) - 1 if expanded else self._HEADER_HEIGHT)
        self.contentsCollapsed.emit(not expanded)

    def paintEvent(self, _):
        header = QtCore.QRect(0, 0, self.width(), self._HEADER_HEIGHT)
        with QtGui.QPainter(self) as painter:
            painter.fillRect(header, self.palette().mid().color().lighter(118))
            painter.drawText(
                header, QtCore.Qt.AlignVCenter, f"  {'▸' if self.collapsed else '▾'}  {self.text()}"
            )
