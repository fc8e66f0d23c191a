// The image for the next question: chosen, dropped anywhere on the page, or pasted.

import { $, showProblem } from "./dom.js";

// How the formats that the gateway reads begin. A browser cannot judge: it shows SVG, but no HEIC.
const SIGNATURES =
  /^(\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP|BM.{13}\0\0\0|.{4}ftyp(avi|hei|hev|mif|msf))/s;

let chosen = null;
let reading = Promise.resolve();

/** Empties the picker, once it has read its file, and returns `{ name, dataUrl, blob }` or null. */
export async function takeImage() {
  await reading;
  const image = chosen;
  setImage(null);
  return image;
}

export function setImage(image) {
  chosen = image;
  $("#chosen").hidden = !image;
  if (image) showImage(image, $("#preview"), $("#file-name"));
}

/** Takes a file, or the promise of one. If it is no image, the earlier choice stays. */
export function chooseFile(file) {
  showProblem();
  reading = reading
    .then(async () => setImage(await read(await file)))
    .catch((error) => showProblem(error.message));
}

export function showImage({ name, blob }, img, caption) {
  const url = URL.createObjectURL(blob);
  caption.textContent = name;
  img.onload = img.onerror = ({ type }) => {
    URL.revokeObjectURL(url);
    img.hidden = type === "error";
    if (img.hidden) caption.append(" (no preview)");
  };
  img.src = url;
}

async function read(file) {
  const unreadable = () => Promise.reject(new Error(`${file.name} cannot be read.`));
  const start = new Uint8Array(await file.slice(0, 18).arrayBuffer().catch(unreadable));
  if (!SIGNATURES.test(String.fromCharCode(...start))) {
    throw new Error(`${file.name} is not a JPEG, PNG, WebP, GIF, BMP, AVIF or HEIC image.`);
  }
  return { name: file.name, blob: file, dataUrl: await dataUrlOf(file).catch(unreadable) };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

$("#file").addEventListener("change", ({ target }) => {
  if (target.files.length) chooseFile(target.files[0]);
  target.value = ""; // So that the same file can be chosen again.
});

$("#remove").addEventListener("click", () => {
  setImage(null);
  $("#file").focus();
});

document.addEventListener("paste", (event) => {
  const [file] = event.clipboardData.files;
  const text = event.clipboardData.getData("text/plain");
  // Office programs add a picture to copied text, and file managers a name to a copied file.
  if (!file || (text && text !== file.name)) return;
  event.preventDefault();
  chooseFile(file);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    const { types, files } = event.dataTransfer;
    if (!types.includes("Files")) return;
    event.preventDefault(); // Or the browser would leave the page to open the file.
    $("#form").classList.toggle("drop-target", type === "dragover");
    if (type === "drop" && files.length) chooseFile(files[0]);
  });
}
