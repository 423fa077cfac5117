// The dialog that renames, describes, merges or removes a class. Each is one action, and one undo step.
import {app, getClassNames, sendAction} from "./api.js";
import {createButton, createElement, setChildren} from "./dom.js";
import {mergeClasses} from "./name_warnings.js";

const dialog = document.getElementById("class-dialog");

export function openClassDialog({name, description}) {
  const nameInput = createElement("input", {value: name, required: true}), descriptionInput = createElement("input", {value: description});
  const errorText = createElement("p.warning", {role: "alert", hidden: true});
  const mergeSelect = createElement("select.grow", {"aria-label": "Merge into", required: true},
    createElement("option", {value: ""}, "Merge into…"),
    getClassNames().filter(other => other !== name).map(other => createElement("option", {value: other}, other)));
  let isSaving = false;

  const createHandler = sendRequest => async event => {
    event.preventDefault();
    if (isSaving) return;
    isSaving = true;
    if (await sendRequest()) return dialog.close();
    isSaving = false;
    setChildren(errorText, `Not saved. ${app.failedActions.at(-1)?.reason ?? ""}`).hidden = false;
  };
  const saveEdit = () => sendAction("edit-class", {name, new_name: nameInput.value, description: descriptionInput.value});
  setChildren(dialog,
    createElement("h2", {}, `Edit ${name}`), errorText,
    createElement("form", {onsubmit: createHandler(saveEdit)},
      createElement("label", {}, "Name", nameInput),
      app.state.hasTextEncoder && createElement("label", {}, "Description, which the model uses instead of the name", descriptionInput),
      createElement("div.row", {}, createElement("button.primary", {}, "Save"), createButton("Cancel", () => dialog.close(), "Esc"))),
    createElement("form.row.list-row", {onsubmit: createHandler(() => mergeClasses(name, mergeSelect.value))},
      mergeSelect, createElement("button", {}, "Merge"), createButton("Remove", createHandler(() => sendAction("remove-class", {name})))));
  dialog.showModal();
  nameInput.select();
}
