# Only the files listed here ship. Testing/module/test_packaging.py names any that are left out.
set(MODULE_PYTHON_SCRIPTS
  RuleExplorer.py
  RuleExplorerLib/__init__.py
  RuleExplorerLib/cohort.py
  RuleExplorerLib/doubt.py
  RuleExplorerLib/explorer.py
  RuleExplorerLib/inquiry.py
  RuleExplorerLib/marks.py
  RuleExplorerLib/panel/__init__.py
  RuleExplorerLib/panel/charts.py
  RuleExplorerLib/panel/cohort.py
  RuleExplorerLib/panel/importance.py
  RuleExplorerLib/panel/marks.py
  RuleExplorerLib/panel/panel.py
  RuleExplorerLib/panel/reporting.py
  RuleExplorerLib/panel/rules.py
  RuleExplorerLib/panel/uncertainty.py
  RuleExplorerLib/panel/verdict.py
  RuleExplorerLib/rows.py
  RuleExplorerLib/words.py
)

set(MODULE_PYTHON_RESOURCES
  Resources/Icons/RuleExplorer.png
)

slicerMacroBuildScriptedModule(
  NAME RuleExplorer
  SCRIPTS ${MODULE_PYTHON_SCRIPTS}
  RESOURCES ${MODULE_PYTHON_RESOURCES}
  WITH_GENERIC_TESTS
)
