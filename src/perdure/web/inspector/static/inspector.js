// Keeps clocks counting and pages current. The server renders everything, so this only fetches a page and patches it in.

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
const interval = Number(document.body.dataset.refresh);
const connection = document.getElementById("connection");

// Times are the database's, whatever this computer's clock says.
let skew = Number(document.body.dataset.now) - Date.now();
let latestRequest = 0;
let navigations = 0;

function span(milliseconds) {
  let left = Math.floor(Math.max(milliseconds, 0) / 1000);
  const parts = [];
  for (const [name, size] of UNITS) {
    const count = Math.floor(left / size);
    left %= size;
    if (count || parts.length || size === 1) parts.push(count + name);
  }
  return parts.slice(0, 2).join(" ");
}

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);

function tick(page) {
  for (const clock of page.querySelectorAll("time[data-clock]")) {
    const age = Date.now() + skew - Date.parse(clock.dateTime);
    const due = age < 2000 ? `in ${span(-age)}` : `${span(age)} overdue`;
    const text = { age: span(age), ago: `${span(age)} ago`, due }[clock.dataset.clock];
    if (clock.textContent !== text && !isSelected(clock)) clock.textContent = text;
  }
}

// A control that has come to mean something else is replaced, so that the focus never passes from one action to another.
const identity = (node) => `${node.nodeName} ${node.id || (node.getAttribute?.("action") ?? node.getAttribute?.("href") ?? "")}`;

// A part that has selected text, or a list that is scrolled or unfolded, stands still until the reader lets go of it.
function holdWhatIsRead(isAsked) {
  for (const part of document.querySelectorAll("main section, main > .heading")) {
    const list = part.querySelector("[data-holds]");
    const isRead = isSelected(part) || Boolean(list?.scrollTop > 0 || list?.querySelector("details[open]"));
    part.toggleAttribute("data-held", isRead && !isAsked);
  }
  // Scrolling the page can keep only the first in its place, so what is above any other stands still too.
  for (const part of [...document.querySelectorAll(".stack > [data-held]")].slice(1)) {
    for (let above = part; above; above = above.previousElementSibling) above.toggleAttribute("data-held", true);
  }
}

// What grows or shrinks above the reader's place must not push that place along.
function keepingPlace(update) {
  const places = ["[data-held]", "[aria-current=step]", ...(scrollY > 0 ? ["main section:hover"] : [])];
  const place = places.map((each) => document.querySelector(each)).find(Boolean);
  const top = place?.getBoundingClientRect().top;
  update();
  if (place?.isConnected) scrollBy(0, place.getBoundingClientRect().top - top);
}

// Nodes that stay are kept, and with them the focus, the selection, scrolling and what is unfolded.
function patch(node, wanted) {
  if (node.isEqualNode(wanted) || node.hasAttribute?.("data-held")) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const children = [...wanted.childNodes];
  const identities = new Set(children.map(identity));
  for (const child of [...node.childNodes]) {
    if (!identities.has(identity(child))) child.remove();
  }
  children.forEach((child, index) => {
    // The white space around a node that has gone must not push the rest out of step.
    while (child.nodeType === Node.ELEMENT_NODE && node.childNodes[index] instanceof Text) node.childNodes[index].remove();
    const present = node.childNodes[index];
    if (present && identity(present) === identity(child)) patch(present, child);
    else node.insertBefore(child, present ?? null);
  });
  while (node.childNodes.length > children.length) node.lastChild.remove();
}

// It `isAsked` if the reader has gone to another address, and not only waited.
async function refresh(isAsked = false) {
  const request = ++latestRequest;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
    // The session has ended, and a reload leads to the login form.
    if (response.redirected) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (request !== latestRequest) return;
    skew = Number(page.body.dataset.now) - Date.now();
    tick(page);
    holdWhatIsRead(isAsked);
    keepingPlace(() => {
      for (const id of ["sections", "main"]) patch(document.getElementById(id), page.getElementById(id));
    });
    connection.hidden = true;
  } catch {
    connection.hidden = false;
  }
}

function revealStep() {
  document.querySelector("[aria-current=step]")?.parentElement.scrollIntoView({ block: "nearest" });
}

async function follow() {
  if (!document.hidden && !navigations) await refresh();
  setTimeout(follow, interval);
}

async function navigate() {
  navigations++;
  await refresh(true);
  navigations--;
  revealStep();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-in-place]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  if (!link.closest("[data-holds]")) link.closest("section")?.querySelector("[data-holds]")?.scrollTo(0, 0);
  navigate();
});

// The server carries a form out only once. This keeps a double click from replacing the answer to the first.
let submittedAt = -Infinity;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.timeStamp - submittedAt < 1000) event.preventDefault();
  else submittedAt = event.timeStamp;
});

// Going back to a page of progress must not start again the work that was stopped.
if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") document.querySelector("form[data-goes-on]")?.submit();

// A notice is for one visit, and not for a reload or a copied address.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}

revealStep();
setInterval(tick, 250, document);
if (interval) {
  addEventListener("popstate", navigate);
  setTimeout(follow, interval);
}
