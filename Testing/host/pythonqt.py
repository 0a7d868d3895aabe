"""Wrappers that give PySide6 objects the behaviour of PythonQt.

A host class exposes its members that have no leading underscore, as CTK's classes expose their properties,
slots, signals and invokable methods.
"""

import enum
import inspect
import itertools
import json
import types
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import shiboken6
from PySide6 import QtCore, QtWidgets

from host import calls, conversion, error_log

# The available classes, each with the members that PySide6 has and Qt 5.15 lacks.
NEWER_THAN_QT5 = json.loads(Path(__file__).with_name("qt6_only.json").read_text())
PROPERTY_TYPES = {"QString": str, "bool": bool, "int": int, "double": float, "QStringList": Sequence[str]}
# PythonQt connects to the overload that Qt 5 declares first.
SHORTER_IN_QT5 = {"finished(int,QProcess::ExitStatus)": 1}

_wrappers = weakref.WeakValueDictionary()
_serial = itertools.count()


def wrap_value(value):
    if isinstance(value, enum.Enum):
        return conversion.Enum(value)
    if isinstance(value, list | tuple):
        return tuple(map(wrap_value, value))
    if not isinstance(value, shiboken6.Shiboken.Object):
        return value
    if (wrapper := _wrappers.get(id(value))) is None:
        wrapper = object.__new__(wrap_class(type(value)))
        _bind_wrapper(wrapper, value)
    return wrapper


def unwrap_value(value):
    if isinstance(value, list | tuple):
        return [unwrap_value(item) for item in value]
    return value._qt if isinstance(value, Wrapper) else value


@cache
def wrap_class(qt_class):
    base = qt_class.__bases__[0]
    bases = (Wrapper if base in (shiboken6.Shiboken.Object, object) else wrap_class(base),)
    return WrapperClass(qt_class.__name__, bases, {"_qt_class": qt_class})


def _bind_wrapper(wrapper, qt_object):
    vars(wrapper)["_qt"] = qt_object
    _wrappers[id(qt_object)] = wrapper


class WrapperClass(type):
    def __init__(cls, name, bases, namespace):
        if "_qt_class" not in namespace and any(n.endswith(("Event", "eventFilter")) for n in namespace):
            raise TypeError(f"{name}: the host cannot call Python overrides of Qt's virtual methods")

    def __getattr__(cls, name):
        if name in cls._statics:
            return cls._statics[name]
        member = _require_member(cls._qt_class, name)
        if isinstance(member, enum.Enum):
            return wrap_value(member)
        if isinstance(member, QtCore.QMetaProperty | QtCore.QMetaMethod | type):
            raise AttributeError(f"{cls.__name__}.{name}: use an instance, or an enum's short name")
        return _wrap_method(member, member, name)


class Wrapper(metaclass=WrapperClass):
    _qt_class = None
    _statics = types.MappingProxyType({})

    def __init__(self, *arguments, **keywords):
        cls = self._qt_class
        calls.record_call(cls.__name__, "__init__")
        _bind_wrapper(self, _call_method(cls, cls, cls.__name__, arguments, keywords))

    def __getattr__(self, name):
        member = _require_member(self._qt_class, name)
        if isinstance(member, QtCore.QMetaProperty):
            return wrap_value(_read_property(self._qt, member))
        if isinstance(member, QtCore.QMetaMethod):
            return Signal(self._qt, member)
        if isinstance(member, enum.Enum):
            return wrap_value(member)
        return _wrap_method(getattr(self._qt, name), member, name)

    def __setattr__(self, name, value):
        if "_qt_class" not in vars(type(self)) and not _find_member(self._qt_class, name):
            vars(self)[name] = value  # A Python subclass may have attributes of its own.
        elif (
            isinstance(member := _require_member(self._qt_class, name), QtCore.QMetaProperty)
            and member.isWritable()
        ):
            _write_property(self._qt, member, value)
        else:
            raise AttributeError(f"{type(self).__name__}.{name} is not a writable property")

    def __bool__(self):
        alive = shiboken6.isValid(self._qt)
        return alive and not (isinstance(self._qt, QtWidgets.QLayout) and self._qt.count() == 0)

    def __eq__(self, other):
        return isinstance(other, Wrapper) and self._qt == other._qt

    def __hash__(self):
        return id(self._qt)

    def connect(self, signature, slot):
        return self._get_signal(signature).connect(slot)

    def disconnect(self, signature, slot=None):
        return self._get_signal(signature).disconnect(slot)

    def property(self, name):
        return getattr(self, self._property_name(name))

    def setProperty(self, name, value):
        setattr(self, self._property_name(name), value)
        return True

    def _property_name(self, name):
        if self._qt.staticMetaObject.indexOfProperty(name) < 0:
            raise AttributeError(f"{type(self).__name__} has no property {name!r}")
        return name

    def _get_signal(self, signature):
        calls.record_call("QObject", "connect")
        meta, normalized = (
            self._qt.staticMetaObject,
            QtCore.QMetaObject.normalizedSignature(signature).toStdString(),
        )
        index = meta.indexOfSignal(normalized.replace("vtkMRMLNode*", "PyObject"))
        if index < 0:
            raise ValueError(f"{type(self).__name__} has no signal {signature!r}")
        _require_member(self._qt_class, normalized.partition("(")[0])
        return Signal(self._qt, meta.method(index))


class Signal:
    def __init__(self, sender, method):
        self.sender, self.name = sender, method.name().toStdString()
        self.signature = method.methodSignature().toStdString()
        self.count = SHORTER_IN_QT5.get(self.signature, method.parameterCount())

    def connect(self, slot):
        call_slot = wrap_slot(slot, self.count)
        connection = QtCore.QObject.connect(self.sender, QtCore.SIGNAL(self.signature), call_slot)
        self._get_connections().append((slot, connection))
        return True

    def disconnect(self, slot=None):
        matches = [entry for entry in self._get_connections() if slot is None or entry[0] == slot]
        for entry in matches if slot is None else matches[:1]:
            self._get_connections().remove(entry)
            QtCore.QObject.disconnect(entry[1])
        return bool(matches)

    def emit(self, *arguments):
        getattr(self.sender, self.name).emit(*unwrap_value(arguments))

    __call__ = emit

    def _get_connections(self):
        return vars(self.sender).setdefault("_connections", {}).setdefault(self.signature, [])


def wrap_slot(slot, argument_count):
    """Call `slot` as PythonQt does: surplus arguments are dropped only for plain functions and methods."""
    function = getattr(slot, "__func__", slot)
    if isinstance(function, types.FunctionType) and not function.__code__.co_flags & inspect.CO_VARARGS:
        argument_count = min(argument_count, function.__code__.co_argcount - (function is not slot))
    signature = inspect.signature(slot)
    try:
        filled = signature.bind(*range(argument_count)).arguments
    except TypeError as error:
        raise TypeError(f"{slot!r} would be given {argument_count} argument(s): {error}") from None
    if overwritten := [
        name for name in filled if signature.parameters[name].default is not inspect.Parameter.empty
    ]:
        raise TypeError(f"the signal would overwrite the default of {overwritten[0]!r} in {slot!r}")

    def call_slot(*arguments):
        try:
            slot(*wrap_value(arguments[:argument_count]))
        except Exception as error:
            error_log.record_exception(error)

    return call_slot


def _wrap_method(bound, declared, name):
    return lambda *arguments, **keywords: wrap_value(_call_method(bound, declared, name, arguments, keywords))


def _call_method(bound, declared, name, arguments, keywords):
    if keywords:
        raise ValueError(f"{name}: PythonQt takes no keyword arguments")
    return conversion.call_overload(bound, unwrap_value(arguments), name, declared)


def _require_member(qt_class, name):
    if not (matches := _find_member(qt_class, name)):
        raise AttributeError(f"{getattr(qt_class, '__name__', '')} has no attribute {name!r} in Slicer")
    owner, member = matches
    calls.record_call(owner, name)
    return member


@cache
def _find_member(qt_class, name):
    """Return the name of the declaring class, and the member. A property hides the getter of its name."""
    if qt_class is None or name.startswith("_") or name.endswith("Event"):
        return None
    classes = qt_class.__mro__
    if any(name in NEWER_THAN_QT5.get(cls.__name__, "").split() for cls in classes):
        return None
    if meta := getattr(qt_class, "staticMetaObject", None):
        if (index := meta.indexOfProperty(name)) >= 0:
            return _find_declaring_class(meta, index, QtCore.QMetaObject.propertyOffset), meta.property(index)
        for index in range(meta.methodCount()):
            method = meta.method(index)
            if method.methodType() == method.MethodType.Signal and method.name().toStdString() == name:
                return _find_declaring_class(meta, index, QtCore.QMetaObject.methodOffset), method
    if (member := getattr(qt_class, name, None)) is None:
        return None
    declared = type(member).__name__ if isinstance(member, enum.Enum) else name
    return next((cls for cls in classes if declared in vars(cls)), qt_class).__name__, member


def _find_declaring_class(meta, index, offset):
    while index < offset(meta):
        meta = meta.superClass()
    return meta.className()


def _read_property(qt_object, meta_property):
    name = meta_property.name()
    if meta_property.isEnumType():  # PySide cannot read all of these as properties.
        return getattr(qt_object, name)()
    return qt_object.property(name)


def _write_property(qt_object, meta_property, value):
    name = meta_property.name()
    kind = int if meta_property.isEnumType() else PROPERTY_TYPES.get(meta_property.typeName(), object)
    try:
        value = conversion.convert_argument(unwrap_value(value), kind)
    except TypeError as error:
        raise AttributeError(f"property {name!r}: {error}") from None
    if isinstance(getattr(type(qt_object), name, None), QtCore.Property):
        setattr(qt_object, name, value)
    elif meta_property.isEnumType():
        setter = f"set{name[0].upper()}{name[1:]}"
        conversion.call_overload(getattr(qt_object, setter), [value], name, getattr(type(qt_object), setter))
    elif value is None or not meta_property.write(qt_object, value):
        raise AttributeError(f"property {name!r} does not accept {value!r}")


def define_property(value_type, default, on_change=None):
    """Define a Qt property that the object stores. The method named `on_change` runs after each write."""
    key = f"_property{next(_serial)}"

    def set_value(self, value):
        vars(self)[key] = value
        if on_change:
            getattr(self, on_change)()

    return QtCore.Property(value_type, lambda self: vars(self).get(key, default), set_value)
