from claims import views
from django.contrib.auth.views import LoginView
from django.urls import path

urlpatterns = [
    path("", views.my_claims, name="my-claims"),
    path("login/", LoginView.as_view(), name="login"),
    path("inbox/", views.inbox, name="inbox"),
    path("inbox/<uuid:id>/", views.decide, name="decide"),
    path("bank/webhook/", views.bank_webhook, name="bank-webhook"),
]
